//! Saves a tiny model in a quantized format, beside a twin in floats that has the dequantized weights.
//!
//! The codes and scales are random. `recorded.rs` checks the same layouts against what the formats' own packages write.

use std::collections::BTreeMap;

use penstock_kernels::{Codes, Table};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::Tiny;

pub type Raw = (Dtype, Vec<usize>, Vec<u8>);

#[derive(Clone, Copy, Debug)]
pub enum Format {
    /// Asymmetric, in its first version.
    Gptq {
        bits: usize,
        group: usize,
        act_order: bool,
    },
    Awq {
        bits: usize,
        group: usize,
    },
    /// The asymmetric integers of compressed-tensors.
    Packed {
        bits: usize,
        group: usize,
        act_order: bool,
    },
    /// It also takes stacked experts, as do the next two.
    Fp8 {
        block: [usize; 2],
    },
    ModelOptNvfp4,
    /// It takes only the experts of gpt-oss.
    Mxfp4,
    /// With double quantization.
    Nf4,
    BitsandbytesInt8,
}

pub const GPTQ: Format = Format::Gptq { bits: 4, group: 16, act_order: true };
pub const AWQ: Format = Format::Awq { bits: 4, group: 32 };
pub const PACKED: Format = Format::Packed { bits: 4, group: 12, act_order: false };
pub const FP8: Format = Format::Fp8 { block: [16, 16] };

pub struct Quantized {
    pub tiny: Tiny,
    pub twin: Tiny,
    pub tensors: BTreeMap<String, Raw>,
}

impl Quantized {
    /// Quantizes every matrix of the tiny model `name`, even its embeddings and routers.
    pub fn new(name: &str, format: Format) -> Self {
        Self::of([Tiny::new(name), Tiny::new(name)], |_| Some(format), format.config())
    }

    /// Of two equal models, the first is quantized to the format that each tensor's name gives.
    pub fn of([tiny, mut twin]: [Tiny; 2], format_of: impl Fn(&str) -> Option<Format>, config: Value) -> Self {
        let mut writer = Writer { random: StdRng::seed_from_u64(1), tensors: BTreeMap::new() };
        let family = tiny.recording["config"]["model_type"].as_str().unwrap();
        for (name, (shape, values)) in &mut twin.tensors {
            let is_conv1d = family == "gpt2" && name.contains(".c_");
            let is_stack = shape.len() == 3 && name.ends_with("_proj");
            let is_matrix = shape.len() == 2 && name.ends_with(".weight");
            let is_transposed = is_conv1d || is_stack && (family == "gpt_oss" || family.starts_with("llama4"));
            let format = format_of(name).filter(|format| match format {
                Format::Mxfp4 => is_stack,
                Format::Fp8 { .. } | Format::ModelOptNvfp4 => is_stack || is_matrix,
                _ => is_matrix,
            });
            match format {
                Some(format) => *values = writer.weight(name, shape, is_transposed, format),
                None => writer.add(name, Dtype::F32, shape, values),
            }
        }
        twin.save("model.safetensors", &twin.tensors);
        tiny.set("config.json", json!({"quantization_config": config}));
        let quantized = Self { tiny, twin, tensors: writer.tensors };
        quantized.save();
        quantized
    }

    pub fn save(&self) {
        save(&self.tiny, "model.safetensors", &self.tensors);
    }
}

pub fn save(tiny: &Tiny, file: &str, tensors: &BTreeMap<String, Raw>) {
    let views = tensors.iter().map(|(name, it)| (name, TensorView::new(it.0, it.1.clone(), &it.2).unwrap()));
    tiny.write(file, safetensors::serialize(views, None).unwrap());
}

impl Format {
    pub fn config(self) -> Value {
        match self {
            Self::Gptq { bits, group, act_order } => {
                json!({"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order, "sym": false})
            }
            Self::Awq { bits, group } => json!({"quant_method": "awq", "bits": bits, "group_size": group}),
            Self::Packed { bits, group, act_order } => {
                let order = act_order.then_some("group");
                let weights = json!({"num_bits": bits, "group_size": group, "symmetric": false, "actorder": order});
                json!({"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}})
            }
            Self::Fp8 { block } => json!({"quant_method": "fp8", "weight_block_size": block}),
            Self::ModelOptNvfp4 => json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}),
            Self::Mxfp4 => json!({"quant_method": "mxfp4"}),
            Self::Nf4 | Self::BitsandbytesInt8 => json!({"quant_method": "bitsandbytes"}),
        }
    }
}

/// Transposes each matrix of a stack.
pub fn transposed<T: Copy>(values: &[T], [rows, columns]: [usize; 2]) -> Vec<T> {
    let of = |matrix: &[T]| Vec::from_iter((0..matrix.len()).map(|at| matrix[at % rows * columns + at / rows]));
    values.chunks(rows * columns).flat_map(of).collect()
}

/// Packs each run of `len` codes into whole words, with the first code in the lowest bits.
fn words(codes: &[u8], len: usize, bits: usize) -> Vec<u32> {
    let of = |codes: &[u8]| {
        let mut words = vec![0; (len * bits).div_ceil(32)];
        (0..len * bits).for_each(|at| words[at / 32] |= u32::from(codes[at / bits] >> (at % bits) & 1) << (at % 32));
        words
    };
    codes.chunks(len).flat_map(of).collect()
}

/// Packs each run of `len` codes into bytes, with the first of each pair in the low nibble.
fn nibbles(codes: &[u8], len: usize) -> Vec<u8> {
    codes.chunks(len).flat_map(|run| run.chunks(2)).map(|pair| pair[0] | pair.get(1).unwrap_or(&0) << 4).collect()
}

struct Writer {
    random: StdRng,
    tensors: BTreeMap<String, Raw>,
}

impl Writer {
    fn add<T: bytemuck::Pod>(&mut self, name: &str, dtype: Dtype, shape: &[usize], values: &[T]) {
        self.tensors.insert(name.into(), (dtype, shape.into(), bytemuck::cast_slice(values).into()));
    }

    fn bytes(&mut self, count: usize, range: std::ops::RangeInclusive<u8>) -> Vec<u8> {
        (0..count).map(|_| self.random.random_range(range.clone())).collect()
    }

    fn scales(&mut self, count: usize, about: f32) -> Vec<f32> {
        (0..count).map(|_| about * self.random.random_range(0.5..1.5)).collect()
    }

    /// Saves a weight that the model has in `shape`, and returns its values.
    fn weight(&mut self, name: &str, shape: &[usize], is_transposed: bool, format: Format) -> Vec<f32> {
        let (stack, &[first, second]) = shape.split_last_chunk().unwrap();
        let [rows, columns] = if is_transposed { [second, first] } else { [first, second] };
        let values = match format {
            Format::Gptq { bits, group, act_order } | Format::Packed { bits, group, act_order } => {
                self.integers(name, [rows, columns], format, [bits, group], act_order)
            }
            Format::Awq { bits, group } => self.integers(name, [rows, columns], format, [bits, group], false),
            Format::Nf4 => self.nf4(name, [rows, columns]),
            Format::BitsandbytesInt8 => {
                let (codes, maxima) = (self.bytes(rows * columns, 0..=255), self.scales(rows, 0.5));
                self.add(name, Dtype::I8, &[rows, columns], &codes);
                self.add(&name.replace(".weight", ".SCB"), Dtype::F32, &[rows], &maxima);
                codes.iter().enumerate().map(|(at, &it)| f32::from(it as i8) * (maxima[at / columns] / 127.0)).collect()
            }
            _ => self.floats(name, stack, [rows, columns], is_transposed && !stack.is_empty(), format),
        };
        if is_transposed { transposed(&values, [rows, columns]) } else { values }
    }

    fn integers(
        &mut self,
        name: &str,
        [rows, columns]: [usize; 2],
        format: Format,
        [bits, size]: [usize; 2],
        act_order: bool,
    ) -> Vec<f32> {
        let (count, middle, module) =
            (columns.div_ceil(size), 1_u8 << (bits - 1), name.strip_suffix("weight").unwrap());
        let mut groups = Vec::from_iter((0..columns).map(|column| (column / size) as u32));
        if act_order {
            rand::seq::SliceRandom::shuffle(&mut groups[..], &mut self.random);
        }
        let (zeros, scales) =
            (self.bytes(rows * count, middle - 1..=middle + 1), self.scales(rows * count, 0.5 / f32::from(middle)));
        let codes = self.bytes(rows * columns, 1..=middle - 1 + middle);
        let (row_words, column_words) = ((columns * bits).div_ceil(32), (rows * bits).div_ceil(32));
        let (by_row, by_group) = (words(&codes, columns, bits), transposed(&zeros, [rows, count]));
        let at = |role: &str| format!("{module}{role}");
        match format {
            Format::Gptq { .. } => {
                self.add(&at("qweight"), Dtype::I32, &[row_words, rows], &transposed(&by_row, [rows, row_words]));
                let less_one = Vec::from_iter(by_group.iter().map(|zero| zero - 1));
                self.add(&at("qzeros"), Dtype::I32, &[count, column_words], &words(&less_one, rows, bits));
                self.add(&at("g_idx"), Dtype::I32, &[columns], &groups);
            }
            Format::Awq { .. } => {
                let order: &[usize] = if bits == 4 { &[0, 2, 4, 6, 1, 3, 5, 7] } else { &[0, 2, 1, 3] };
                let pack = |codes: &[u8]| {
                    let of_word = |own: &[u8]| Vec::from_iter(order.iter().map(|&at| *own.get(at).unwrap_or(&0)));
                    let ordered = codes.chunks(rows).flat_map(|run| run.chunks(order.len())).flat_map(of_word);
                    words(&Vec::from_iter(ordered), order.len(), bits)
                };
                let by_column = transposed(&codes, [rows, columns]);
                self.add(&at("qweight"), Dtype::I32, &[columns, column_words], &pack(&by_column));
                self.add(&at("qzeros"), Dtype::I32, &[count, column_words], &pack(&by_group));
            }
            _ => {
                self.add(&at("weight_packed"), Dtype::I32, &[rows, row_words], &by_row);
                self.add(&at("weight_shape"), Dtype::I64, &[2], &[rows as i64, columns as i64]);
                let packed = transposed(&words(&by_group, rows, bits), [count, column_words]);
                self.add(&at("weight_zero_point"), Dtype::I32, &[column_words, count], &packed);
                act_order.then(|| self.add(&at("weight_g_idx"), Dtype::I32, &[columns], &groups));
            }
        }
        match format {
            Format::Packed { .. } => self.add(&at("weight_scale"), Dtype::F32, &[rows, count], &scales),
            _ => self.add(&at("scales"), Dtype::F32, &[count, rows], &transposed(&scales, [rows, count])),
        }
        let value = |(at, &code): (usize, &u8)| {
            let group = at / columns * count + groups[at % columns] as usize;
            (f32::from(code) - f32::from(zeros[group])) * scales[group]
        };
        codes.iter().enumerate().map(value).collect()
    }

    fn nf4(&mut self, name: &str, [rows, columns]: [usize; 2]) -> Vec<f32> {
        let (count, blocks) = (rows * columns, (rows * columns).div_ceil(64));
        let (codes, maxima) = (self.bytes(count, 0..=15), self.bytes(blocks, 0..=255));
        let (levels, outer) = (self.scales(256, 1.0), self.scales(blocks.div_ceil(256), 0.25));
        let packed = Vec::from_iter(nibbles(&codes, count).into_iter().map(|byte| byte.rotate_left(4)));
        let state = json!({"blocksize": 64, "shape": [rows, columns], "nested_offset": 0.25}).to_string();
        self.add(name, Dtype::U8, &[packed.len(), 1], &packed);
        self.add(&format!("{name}.absmax"), Dtype::U8, &[blocks], &maxima);
        self.add(&format!("{name}.nested_absmax"), Dtype::F32, &[outer.len()], &outer);
        self.add(&format!("{name}.nested_quant_map"), Dtype::F32, &[256], &levels);
        self.add(&format!("{name}.quant_state.bitsandbytes__nf4"), Dtype::U8, &[state.len()], state.as_bytes());
        let scale = |block: usize| levels[usize::from(maxima[block])] * outer[block / 256] + 0.25;
        codes.iter().enumerate().map(|(at, &code)| Codes::Table(Table::Nf4).level(code) * scale(at / 64)).collect()
    }

    /// FP8 and FP4. Only MXFP4 saves a stack that `is_transposed` with a row for each output.
    fn floats(
        &mut self,
        name: &str,
        stack: &[usize],
        size: [usize; 2],
        is_transposed: bool,
        format: Format,
    ) -> Vec<f32> {
        let ([rows, columns], matrices) = (size, stack.iter().product::<usize>());
        let (levels, block) = match format {
            Format::Fp8 { block } => (Codes::E4m3, block),
            _ => (Codes::Table(Table::E2m1), [1, if matches!(format, Format::Mxfp4) { 32 } else { 16 }]),
        };
        let (grid, count) = ([rows.div_ceil(block[0]), columns.div_ceil(block[1])], matrices * rows * columns);
        let add = |writer: &mut Self, role: &str, dtype, [rows, columns]: [usize; 2], bytes: &[u8]| {
            let values = Vec::from_iter(bytes.chunks(bytes.len() / (matrices * rows * columns)));
            let (own, bytes) = match is_transposed {
                true => ([columns, rows], transposed(&values, [rows, columns]).concat()),
                false => ([rows, columns], bytes.into()),
            };
            writer.add(&format!("{name}{role}"), dtype, &[stack, &own].concat(), &bytes);
        };
        let (mut codes, cells) = (self.bytes(count, 0..=15), matrices * grid[0] * grid[1]);
        let scales = match format {
            Format::Fp8 { .. } => {
                let magnitudes = self.bytes(count, 0x60..=0x7e);
                codes.iter_mut().zip(magnitudes).for_each(|(code, magnitude)| *code = *code << 7 | magnitude);
                let scales = self.scales(cells, 0.6 / 448.0);
                add(self, "", Dtype::F8_E4M3, size, &codes);
                add(self, "_scale_inv", Dtype::F32, grid, bytemuck::cast_slice(&scales));
                scales
            }
            Format::Mxfp4 => {
                let powers = self.bytes(cells, 122..=124);
                self.add(
                    &format!("{name}_blocks"),
                    Dtype::U8,
                    &[matrices, rows, grid[1], 16],
                    &nibbles(&codes, columns),
                );
                self.add(&format!("{name}_scales"), Dtype::U8, &[matrices, rows, grid[1]], &powers);
                powers.iter().map(|&power| 2_f32.powi(i32::from(power) - 127)).collect()
            }
            _ => {
                let (inner, role) = (self.bytes(cells, 0x70..=0x7e), if stack.is_empty() { "" } else { "_weight" });
                add(self, "", Dtype::U8, [rows, columns.div_ceil(2)], &nibbles(&codes, columns));
                add(self, &format!("{role}_scale"), Dtype::F8_E4M3, grid, &inner);
                self.add(&format!("{name}{role}_scale_2"), Dtype::F32, &[], &[3e-4_f32]);
                let module = name.strip_suffix("weight").map_or(format!("{name}_"), str::to_owned);
                self.add(&format!("{module}input_scale"), Dtype::F32, &[], &[1_f32]);
                inner.iter().map(|&scale| Codes::E4m3.level(scale) * 3e-4).collect()
            }
        };
        let value = |(at, &code): (usize, &u8)| {
            let (matrix, row, column) = (at / (rows * columns), at / columns % rows, at % columns);
            levels.level(code) * scales[(matrix * grid[0] + row / block[0]) * grid[1] + column / block[1]]
        };
        codes.iter().enumerate().map(value).collect()
    }
}

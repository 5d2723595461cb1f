//! A head that is wired wrongly only drafts badly, so each kind's drafts are compared with those of a plain
//! implementation that has no cache. That makes up each weight when it first needs it, and the checkpoint is then saved
//! from those.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use penstock_kernels::reference::Reference;
use penstock_model::Model;
use penstock_protocol::{
    Block, Change, Draft, Entry, Folders, FromShard, SequenceId, StateSpan, Step, TableEdit, Token, Want, WorkerSize,
};
use penstock_shard::Worker;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

const WIDTH: usize = 24;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HEAD_SIZE: usize = 8;
const INNER: usize = 20;
const LAYERS: usize = 8;
const VOCABULARY: usize = 50;
/// EAGLE-3's reduced vocabulary is every second token.
const REDUCED: usize = 25;
const DRAFT: usize = 3;

type Row = Vec<f32>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Qwen,
    DeepSeek,
    Eagle,
    Speculators,
}

/// The tensors of one checkpoint.
struct Weights {
    tensors: RefCell<HashMap<String, (Vec<usize>, Row)>>,
    rng: RefCell<StdRng>,
    /// Qwen3.5's norms add one to their weights, and its attention has norms and a gate.
    is_qwen: bool,
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn sum(a: &[f32], b: &[f32]) -> Row {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn best(logits: &[f32]) -> Token {
    (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as Token
}

fn rotate(head: &[f32], position: usize) -> Row {
    let half = HEAD_SIZE / 2;
    let turned = |at: usize| {
        let (sin, cos) = (position as f32 / 100_f32.powf((at % half) as f32 / half as f32)).sin_cos();
        head[at] * cos + if at < half { -head[at + half] } else { head[at - half] } * sin
    };
    (0..HEAD_SIZE).map(turned).collect()
}

impl Weights {
    fn new(seed: u64, is_qwen: bool) -> Self {
        Self { tensors: RefCell::default(), rng: StdRng::seed_from_u64(seed).into(), is_qwen }
    }

    fn with<T>(&self, module: &str, shape: &[usize], read: impl FnOnce(&[f32]) -> T) -> T {
        let middle = if shape.len() == 1 && !self.is_qwen { 1.0 } else { 0.0 };
        let value = |_| middle + self.rng.borrow_mut().random_range(-0.5..0.5);
        let make = || (shape.to_vec(), (0..shape.iter().product::<usize>()).map(value).collect());
        read(&self.tensors.borrow_mut().entry(format!("{module}.weight")).or_insert_with(make).1)
    }

    fn embed(&self, module: &str, token: Token) -> Row {
        self.with(module, &[VOCABULARY, WIDTH], |table| table[token as usize * WIDTH..][..WIDTH].to_vec())
    }

    fn linear(&self, module: &str, outputs: usize, input: &[f32]) -> Row {
        self.with(module, &[outputs, input.len()], |all| all.chunks(input.len()).map(|row| dot(row, input)).collect())
    }

    fn norm(&self, module: &str, input: &[f32]) -> Row {
        let scale = (dot(input, input) / input.len() as f32 + 1e-6).sqrt().recip();
        let scaled = |(value, weight): (&f32, &f32)| value * scale * (weight + f32::from(self.is_qwen));
        self.with(module, &[input.len()], |weights| input.iter().zip(weights).map(scaled).collect())
    }

    /// A decoder layer whose attention reads `inputs`, and is added to `stream`.
    fn layer(&self, layer: &str, inputs: &[Row], stream: &[Row]) -> Vec<Row> {
        let at = |module: &str| format!("{layer}.{module}");
        let prepared = |norm: &str, head: &[f32], position| match self.is_qwen {
            true => rotate(&self.norm(&at(norm), head), position),
            false => rotate(head, position),
        };
        let (mut keys, mut values, mut outputs) = (Vec::<Row>::new(), Vec::<Row>::new(), Vec::new());
        for (position, (input, stream)) in inputs.iter().zip(stream).enumerate() {
            let key = self.linear(&at("self_attn.k_proj"), KV_HEADS * HEAD_SIZE, input);
            keys.push(key.chunks(HEAD_SIZE).flat_map(|head| prepared("self_attn.k_norm", head, position)).collect());
            values.push(self.linear(&at("self_attn.v_proj"), KV_HEADS * HEAD_SIZE, input));
            let (each, mut attended) = (HEAD_SIZE << usize::from(self.is_qwen), Row::new());
            for (head, projected) in self.linear(&at("self_attn.q_proj"), HEADS * each, input).chunks(each).enumerate()
            {
                let query = prepared("self_attn.q_norm", &projected[..HEAD_SIZE], position);
                let first = head / (HEADS / KV_HEADS) * HEAD_SIZE;
                let shares = Row::from_iter(keys.iter().map(|key| (dot(&query, &key[first..]) / 8_f32.sqrt()).exp()));
                attended.extend((0..HEAD_SIZE).map(|column| {
                    let gate = projected.get(HEAD_SIZE + column).map_or(1.0, |&gate| sigmoid(gate));
                    let weighted = values.iter().zip(&shares).map(|(value, share)| value[first + column] * share);
                    gate * weighted.sum::<f32>() / shares.iter().sum::<f32>()
                }));
            }
            let stream = sum(stream, &self.linear(&at("self_attn.o_proj"), WIDTH, &attended));
            let normed = self.norm(&at("post_attention_layernorm"), &stream);
            let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"].map(|module| self.linear(&at(module), INNER, &normed));
            let inner = Row::from_iter(gate.iter().zip(up).map(|(&gate, up)| gate * sigmoid(gate) * up));
            outputs.push(sum(&stream, &self.linear(&at("mlp.down_proj"), WIDTH, &inner)));
        }
        outputs
    }

    fn pre_norm_layer(&self, layer: &str, stream: &[Row]) -> Vec<Row> {
        let inputs = Vec::from_iter(stream.iter().map(|row| self.norm(&format!("{layer}.input_layernorm"), row)));
        self.layer(layer, &inputs, stream)
    }

    fn save(&self, folder: &Path, config: &Value, extra: Option<(String, Tensor)>) {
        let tensors = self.tensors.borrow();
        let tensor =
            |(shape, values): &(Vec<usize>, Row)| Tensor::from_slice(values, &shape[..], &Device::Cpu).unwrap();
        let all: HashMap<_, _> = tensors.iter().map(|(name, it)| (name.clone(), tensor(it))).chain(extra).collect();
        candle_core::safetensors::save(&all, folder.join("model.safetensors")).unwrap();
        std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
    }
}

struct Models {
    kind: Kind,
    served: Weights,
    eagle: Weights,
}

impl Models {
    /// The input of each layer of the served model, and then its output.
    fn hidden_states(&self, tokens: &[Token]) -> Vec<Vec<Row>> {
        let mut states = vec![Vec::from_iter(tokens.iter().map(|&it| self.served.embed("model.embed_tokens", it)))];
        (0..LAYERS).for_each(|at| states.push(self.served.pre_norm_layer(&format!("model.layers.{at}"), &states[at])));
        states[LAYERS].iter_mut().for_each(|row| *row = self.served.norm("model.norm", row));
        states
    }

    /// The head's next token, and the features that go with that.
    fn head(&self, features: &[Row], next: &[Token]) -> (Token, Row) {
        let (served, eagle, rows) = (&self.served, &self.eagle, features.iter().zip(next));
        let mtp = |prefix: &str, [projection, of_embedding, of_features, of_output]: [&str; 4], layer: &str| {
            let at = |module: &str| format!("{prefix}.{module}");
            let joined = |(features, &token): (&Row, &Token)| {
                let embedding = served.norm(&at(of_embedding), &served.embed("model.embed_tokens", token));
                served.linear(&at(projection), WIDTH, &[embedding, served.norm(&at(of_features), features)].concat())
            };
            let outputs = served.pre_norm_layer(layer, &Vec::from_iter(rows.clone().map(joined)));
            let output = served.norm(&at(of_output), outputs.last().unwrap());
            (best(&served.linear("lm_head", VOCABULARY, &output)), output)
        };
        let is_original = match self.kind {
            Kind::Qwen => {
                return mtp("mtp", ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"], "mtp.layers.0");
            }
            Kind::DeepSeek => {
                return mtp("model.layers.8", ["eh_proj", "enorm", "hnorm", "shared_head.norm"], "model.layers.8");
            }
            kind => kind == Kind::Eagle,
        };
        let layer = if is_original { "midlayer" } else { "layers.0" };
        let input_and_stream = |(features, &token): (&Row, &Token)| {
            let embedding = if is_original {
                served.embed("model.embed_tokens", token)
            } else {
                eagle.embed("embed_tokens", token)
            };
            let normed = eagle.norm(&format!("{layer}.hidden_norm"), features);
            let input = [eagle.norm(&format!("{layer}.input_layernorm"), &embedding), normed.clone()].concat();
            (input, if is_original { features.clone() } else { normed })
        };
        let (inputs, stream): (Vec<Row>, Vec<Row>) = rows.map(input_and_stream).unzip();
        let output = eagle.layer(layer, &inputs, &stream).pop().unwrap();
        (2 * best(&eagle.linear("lm_head", REDUCED, &eagle.norm("norm", &output))) + 1, output)
    }

    /// The draft after `tokens`, whose `states` may go on further.
    fn draft(&self, states: &[Vec<Row>], tokens: &[Token]) -> Vec<Token> {
        let tapped = |layers: [usize; 3], at: usize| layers.map(|layer| states[layer][at].clone()).concat();
        let features_at = |at: usize| match self.kind {
            Kind::Qwen | Kind::DeepSeek => states[LAYERS][at].clone(),
            Kind::Eagle => self.eagle.linear("fc", WIDTH, &tapped([2, 4, 5], at)),
            Kind::Speculators => self.eagle.linear("fc", WIDTH, &self.eagle.norm("input_norm", &tapped([1, 3, 7], at))),
        };
        let (mut features, mut next) = (Vec::from_iter((0..tokens.len() - 1).map(features_at)), tokens[1..].to_vec());
        for _ in 0..DRAFT {
            let (token, output) = self.head(&features, &next);
            features.push(output);
            next.push(token);
        }
        next.split_off(tokens.len() - 1)
    }

    fn load(&self) -> Worker<Reference> {
        let config = |layers: usize| {
            json!({
                "model_type": if self.kind == Kind::Qwen { "qwen3_5_text" } else { "llama" }, "vocab_size": VOCABULARY,
                "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": layers, "head_dim": HEAD_SIZE,
                "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "rope_theta": 100.0,
                "partial_rotary_factor": 1.0, "full_attention_interval": 1, "num_nextn_predict_layers": 1,
            })
        };
        let mut of_head = config(1);
        if self.kind == Kind::Speculators {
            of_head = json!({
                "speculators_model_type": "eagle3", "transformer_layer_config": of_head, "norm_before_fc": true,
                "eagle_aux_hidden_state_layer_ids": [1, 3, 7], "embed_requires_grad": true,
            });
        }
        of_head["draft_vocab_size"] = REDUCED.into();
        let [folder, head_folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        self.served.save(folder.path(), &config(LAYERS), None);
        let offsets = Tensor::arange(1, 1 + REDUCED as i64, &Device::Cpu).unwrap();
        self.eagle.save(head_folder.path(), &of_head, Some(("d2t".into(), offsets)));
        let mut model = Model::open(&Folders::one(folder.path()), None).unwrap();
        let head = match self.kind {
            Kind::Qwen | Kind::DeepSeek => model.take_own_head().unwrap(),
            _ => model.open_head(&Folders::one(head_folder.path()), of_head.as_object().unwrap().clone()),
        };
        let size = WorkerSize { blocks: 6, slots: 0, step_tokens: 32, source_tokens: 0 };
        Worker::new(Reference, &model, Some(&head.unwrap()), size, None).unwrap()
    }
}

/// A sequence as the router would send it.
struct Client<'a> {
    worker: &'a mut Worker<Reference>,
    sequence: SequenceId,
    table: [Block; 3],
    changes: Vec<Change>,
    tokens: Vec<Token>,
    computed: usize,
}

impl<'a> Client<'a> {
    fn open(worker: &'a mut Worker<Reference>, table: [Block; 3], prompt: &[Token], cached: usize) -> Self {
        let (sequence, prompt_len, tokens) = (table[2].into(), prompt.len(), prompt[..cached].to_vec());
        let open = Change::Open {
            adapter: None,
            sequence,
            sampling: Arc::default(),
            prompt_len,
            rope_length: 0,
            tokens,
            source: None,
        };
        Self { worker, sequence, table, changes: vec![open], tokens: prompt.to_vec(), computed: cached }
    }

    /// Computes the next `count` tokens, and returns what the head has drafted after them.
    fn step(&mut self, count: usize, want: Want) -> Vec<Token> {
        let Self { sequence, computed: position, .. } = *self;
        let (tokens, state) = (self.tokens[position..][..count].to_vec(), StateSpan::default());
        let tables = vec![TableEdit { keep: 0, append: self.table.into() }];
        let entries = vec![Entry { sequence, position, tokens, tables, state, score: Vec::new(), want }];
        let step =
            Step { changes: std::mem::take(&mut self.changes), entries, reports_drafts: true, ..Step::default() };
        let mut drafted = Vec::new();
        let note = |message| {
            let FromShard::Drafts(drafts) = message else { panic!("no other step is in flight") };
            drafted.extend(drafts.into_iter().flat_map(|(_, tokens)| tokens));
        };
        self.worker.begin(step, note).unwrap();
        self.computed += count;
        for (_, outcome) in self.worker.finish().unwrap().unwrap().outcomes {
            let outcome = outcome.unwrap();
            self.computed += outcome.accepted.len();
            self.tokens.extend(outcome.accepted.iter().map(|it| it.chosen.token).chain([outcome.next[0].token]));
        }
        drafted
    }
}

#[test]
fn each_kind_of_head_drafts_as_a_plain_implementation_does() {
    for kind in [Kind::Qwen, Kind::DeepSeek, Kind::Eagle, Kind::Speculators] {
        let models = Models { kind, served: Weights::new(1, kind == Kind::Qwen), eagle: Weights::new(2, false) };
        let mut text = Vec::from_iter((0..24).map(|at: Token| at * at % 47));
        let mut states = Vec::new();
        while text.len() < 44 {
            states = models.hidden_states(&text);
            text.push(best(&models.served.linear("lm_head", VOCABULARY, states[LAYERS].last().unwrap())));
        }
        models.draft(&states, &text[..2]);
        let mut worker = models.load();
        let verify = |draft| Want::Verify { choice: 0, draft };
        let check_draft = |client: &mut Client| {
            let (len, draft) = (client.tokens.len(), Draft::Model { most: DRAFT, source: Vec::new() });
            assert_eq!(client.step(1, verify(draft)), models.draft(&states, &text[..len]), "{kind:?} after {len}");
            assert_eq!(client.tokens, text[..client.tokens.len()], "{kind:?}");
        };

        // The prompt comes in chunks. The head's drafts follow its own, plain steps, and those that n-grams have made.
        let mut first = Client::open(&mut worker, [4, 1, 3], &text[..24], 0);
        _ = [(1, Want::Nothing), (15, Want::Nothing), (8, Want::Sample(0..1))].map(|(count, it)| first.step(count, it));
        while first.tokens.len() < 34 {
            check_draft(&mut first);
            check_draft(&mut first);
            first.step(1, Want::Sample(0..1));
            let len = first.tokens.len();
            first.step(1, verify(Draft::Tokens(vec![text[len], (text[len + 1] + 1) % VOCABULARY as Token])));
        }
        // Another sequence finds two of those blocks in the prefix cache.
        let mut second = Client::open(&mut worker, [4, 1, 0], &text[..34], 32);
        second.step(2, Want::Sample(0..1));
        (0..2).for_each(|_| check_draft(&mut second));
    }
}

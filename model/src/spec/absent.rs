//! Tensors that transformers makes for itself, so that a checkpoint may leave them out.

use penstock_ops::Tensor;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Absent {
    Zeros,
    /// The weight of a norm that has none.
    Ones,
    /// The slope of each head under ALiBi.
    AlibiSlopes,
    /// The sinusoidal position embeddings of Marian and Pegasus.
    Sinusoids,
    /// Those of M2M-100, which have a lower last frequency and a row of zeros for the pad token.
    FairseqSinusoids {
        pad: usize,
    },
}

impl Absent {
    pub fn rule(self) -> &'static str {
        if self == Absent::Zeros { "zeros" } else { "sinusoids" }
    }

    /// A table's rows hold the sines, then the cosines.
    pub fn make(self, shape: &[usize]) -> Tensor {
        let width = shape[shape.len() - 1];
        let value = |row: usize, column: usize| match self {
            Absent::Zeros => 0.0,
            Absent::Ones => 1.0,
            // Heads beyond a power of two take the slopes that lie between those of the others.
            Absent::AlibiSlopes => {
                let power = 1 << width.ilog2();
                let step = if column < power { column as f64 + 1.0 } else { (column - power) as f64 + 0.5 };
                (-8.0 * step / power as f64).exp2() as f32
            }
            Absent::Sinusoids => {
                let (half, row) = (width.div_ceil(2), row as f64);
                let angle = row / 1e4_f64.powf((2 * (column % half)) as f64 / width as f64);
                (if column < half { angle.sin() } else { angle.cos() }) as f32
            }
            Absent::FairseqSinusoids { pad } if row == pad || column >= width / 2 * 2 => 0.0,
            Absent::FairseqSinusoids { .. } => {
                let half = width / 2;
                let step = (1e4_f64.ln() / (half as f64 - 1.0)) as f32;
                let angle = row as f32 * ((column % half) as f32 * -step).exp();
                if column < half { angle.sin() } else { angle.cos() }
            }
        };
        let values = (0..shape.iter().product()).map(|at: usize| value(at / width, at % width));
        Tensor::new(values.collect(), shape.iter().skip(1).product())
    }
}

//! The modules that sentence-transformers runs after the encoder. `modules.json` lists them, and each has its own
//! folder.

use std::path::{Component, Path, PathBuf};

use penstock_files::read_json;
use penstock_ops::Activation;
use penstock_protocol::{Folders, LoadError};
use serde::Deserialize;

use crate::WeightFiles;
use crate::checkpoint::Checkpoint;
use crate::config::{CONFIG, Config};
use crate::spec::{Linear, MatrixSlot, Pooler, PoolerStage, Pooling, TANH, VectorSlot};

const SERVED: &str = "It implements one Transformer, then Pooling, then Dense, LayerNorm, Normalize and Dropout. \
                      To serve the model without its modules, remove modules.json.";
/// The default of torch's `LayerNorm`.
const EPS: f32 = 1e-5;

pub struct Modules {
    folder: PathBuf,
    modules: Vec<Module>,
}

#[derive(Deserialize)]
struct Module {
    path: Option<String>,
    #[serde(rename = "type")]
    class: String,
}

impl Module {
    fn path(&self) -> &str {
        self.path.as_deref().unwrap_or_default()
    }

    /// The class name without its package, since the library has moved classes between packages. A class from another
    /// library has no kind.
    fn kind(&self) -> &str {
        self.class.strip_prefix("sentence_transformers.").and_then(|it| it.rsplit('.').next()).unwrap_or_default()
    }
}

impl Modules {
    pub const FILE: &str = "modules.json";
    pub const SETTINGS: &str = "config_sentence_transformers.json";
    /// The first of these files that exists is read.
    pub const ENCODER_SETTINGS: &[&str] = &[
        "sentence_bert_config.json",
        "sentence_roberta_config.json",
        "sentence_distilbert_config.json",
        "sentence_camembert_config.json",
        "sentence_xlm-roberta_config.json",
    ];

    /// Reads the `modules.json` of `folder`, if it has one.
    pub fn read(folder: &Path) -> Result<Option<Self>, LoadError> {
        let file = folder.join(Self::FILE);
        if file.symlink_metadata().is_err() {
            return Ok(None);
        }
        let modules: Vec<Module> = read_json(&file)?;
        let leaves =
            |path: &str| Path::new(path).components().any(|it| !matches!(it, Component::Normal(_) | Component::CurDir));
        match modules.iter().map(Module::path).find(|path| leaves(path)) {
            None => Ok(Some(Self { folder: folder.into(), modules })),
            Some(outside) => Err(LoadError::new(
                format!("{} lists {outside:.200?}, which is outside the model's folder", Self::FILE),
                "Move the module's folder beside that file, and list it by its name alone.",
            )),
        }
    }

    /// Finds the adapter's modules, or else the model's. Early versions of the library kept the encoder in a subfolder,
    /// so the parent folder is tried too.
    pub(crate) fn of(folders: &Folders) -> Result<Option<Self>, LoadError> {
        if folders.gguf.is_some() {
            return folders.adapter.as_deref().map_or(Ok(None), Self::read);
        }
        let mut own = folders.adapter.iter().chain([&folders.config]).map(|folder| Self::read(folder));
        own.find_map(Result::transpose).transpose().map(|own| {
            let above =
                || Self::read(folders.config.parent()?).ok()?.filter(|it| it.encoder_folder() == folders.config);
            own.or_else(above)
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn encoder_folder(&self) -> PathBuf {
        self.modules
            .first()
            .filter(|it| !it.path().is_empty())
            .map_or(self.folder.clone(), |it| self.folder.join(it.path()))
    }

    /// The folders of the modules after the encoder, relative to that of `modules.json`.
    pub fn later_folders(&self) -> impl Iterator<Item = &str> {
        self.modules.iter().skip(1).map(Module::path).filter(|path| !path.is_empty())
    }

    /// Whether anything follows the encoder. In a cross-encoder, nothing does.
    pub(crate) fn embed(&self) -> bool {
        self.modules.len() > 1
    }

    /// Builds the pooler, and tells whether a prompt's tokens are pooled. The modules' tensors are added to
    /// `checkpoint`, each under its folder's name and a slash.
    pub(crate) fn pooler(
        &self,
        hidden_size: usize,
        checkpoint: &mut Checkpoint,
    ) -> Result<(Pooler<MatrixSlot, VectorSlot>, bool), LoadError> {
        let (mut pooler, mut pools_prompt) = (Pooler { poolings: Vec::new(), stages: Vec::new() }, true);
        for (index, module) in self.modules.iter().enumerate() {
            let (path, folder) = (module.path(), self.folder.join(module.path()));
            let (kind, inputs) = (module.kind(), pooler.widths(hidden_size).last().unwrap_or_default());
            let file = folder.join(CONFIG);
            let config = match (index, kind) {
                (0, "Transformer") | (1.., "Dropout") => continue,
                (2.., "Normalize") if !file.exists() => Config::new(CONFIG, Default::default()),
                (1, "Pooling") | (2.., "Dense" | "LayerNorm" | "Normalize") => {
                    Config::new(format!("{path}/{CONFIG}"), read_json(&file)?)
                }
                _ => {
                    let (file, class) = (Self::FILE, &module.class);
                    let cause =
                        format!("{file} has {class:.200?} as module {index}, which Penstock does not implement");
                    return Err(LoadError::new(cause, SERVED));
                }
            };
            for field in ["module_input_name", "module_output_name"] {
                if config.text(field, "sentence_embedding") != "sentence_embedding" {
                    config.unsupported(field, "It gives one embedding for a text.");
                }
            }
            match kind {
                "Pooling" => (pooler.poolings, pools_prompt) = (poolings(&config), config.or("include_prompt", true)),
                "Dense" => pooler.stages.push(dense(&config, path, inputs)),
                "LayerNorm" => {
                    pooler.stages.push(PoolerStage::Norm(VectorSlot::layer_norm(&format!("{path}/norm"), inputs, EPS)))
                }
                _ => pooler.stages.push(PoolerStage::Normalize),
            }
            config.finish()?;
            if matches!(kind, "Dense" | "LayerNorm") {
                let tensors = Checkpoint::open(&folder, WeightFiles::MODEL)?.tensors.into_iter();
                checkpoint.tensors.extend(tensors.map(|(name, stored)| (format!("{path}/{name}"), stored)));
            }
        }
        match pooler.poolings.is_empty() {
            true => Err(LoadError::new(format!("{} lists no Pooling module", Self::FILE), SERVED)),
            false => Ok((pooler, pools_prompt)),
        }
    }
}

fn poolings(config: &Config) -> Vec<Pooling> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a name, or a list of names")]
    enum Names {
        One(String),
        Many(Vec<String>),
    }
    let named = |name: &String| Pooling::ALL.iter().find(|it| it.1 == name).map(|it| it.0);
    let poolings = match config.optional("pooling_mode") {
        Some(Names::One(name)) => named(&name).map(|pooling| vec![pooling]),
        Some(Names::Many(names)) => names.iter().map(named).collect(),
        None => Some(Pooling::ALL.iter().filter(|it| config.or(it.2, false)).map(|it| it.0).collect()),
    };
    match poolings.filter(|poolings| poolings.len() <= Pooling::ALL.len()) {
        Some(none) if none.is_empty() => vec![Pooling::Mean],
        Some(poolings) => poolings,
        None => {
            config.unsupported("pooling_mode", &format!("It implements {}.", Pooling::ALL.map(|it| it.1).join(", ")));
            Vec::new()
        }
    }
}

fn dense(config: &Config, path: &str, inputs: usize) -> PoolerStage<MatrixSlot, VectorSlot> {
    if config.size("in_features", inputs) != inputs {
        config.invalid("in_features", &format!("the module before it gives {inputs} values"));
    }
    if config.is_on("use_residual") {
        config.unsupported("use_residual", "It implements a dense layer with a bias and an activation.");
    }
    let activation = match config.text("activation_function", "Tanh").rsplit('.').next() {
        Some("Tanh") => TANH,
        Some("Identity") => Activation::Identity,
        Some("ReLU") => Activation::Relu,
        Some("GELU") => Activation::Gelu,
        Some("SiLU") => Activation::Silu,
        _ => {
            config.unsupported("activation_function", "It implements Tanh, Identity, ReLU, GELU and SiLU.");
            Activation::Identity
        }
    };
    let outputs = config.size("out_features", inputs);
    PoolerStage::Dense(Linear::new(&format!("{path}/linear"), outputs, inputs, config.or("bias", true)), activation)
}

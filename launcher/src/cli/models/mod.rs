//! From the command line and `--models-file` to the flags of each model.

mod file;

use std::collections::HashMap;
use std::sync::Arc;

use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, Command, FromArgMatches};
use penstock_protocol::LoadError;

use super::flags::{EngineFlags, ServedFlags};

const MODEL_ID: &str = "model_id";
/// The flags that name something of one model's, and so cannot hold for several.
const OF_ONE_MODEL: [&str; 9] = [
    "revision",
    "served_model_name",
    "base_model_id",
    "mmproj",
    "weights_cache_override",
    "tokenizer_config_path",
    "chat_template",
    "draft_model_id",
    "draft_revision",
];
/// The flags that belong to the first `--model-id`, however many there are.
const OF_THE_FIRST: [&str; 3] = ["lora_adapters", "lora_modules", "lora_dir"];

pub struct ModelSettings {
    pub engine: Arc<EngineFlags>,
    pub served: ServedFlags,
    /// Whether its `--cuda-memory-fraction` is for itself alone, rather than for all the models.
    pub has_own_fraction: bool,
}

impl ModelSettings {
    pub fn id(&self) -> &str {
        self.engine.model.model_id.as_deref().unwrap_or_default()
    }

    /// There is at least one.
    pub fn names(&self) -> Vec<String> {
        let given = Vec::from_iter(self.served.served_model_name.iter().filter(|name| !name.is_empty()).cloned());
        if given.is_empty() { vec![self.id().into()] } else { given }
    }
}

/// Lets a server's `--model-id` be repeated. The tools share the flag, and have one model.
pub fn repeatable(serve: Command) -> Command {
    serve.mut_args(|flag| match flag.get_help().filter(|_| flag.get_id() == MODEL_ID) {
        Some(help) => {
            let help = format!("{help}. Repeat it to serve several models");
            flag.action(ArgAction::Append).help(help)
        }
        None => flag,
    })
}

/// The models of `--model-id`, of which `first` has the first one's flags, and then those of the `file`.
pub fn list(
    first: (EngineFlags, ServedFlags),
    file: Option<&str>,
    given: &ArgMatches,
) -> Result<Vec<ModelSettings>, LoadError> {
    let settings =
        |(engine, served), has_own_fraction| ModelSettings { engine: Arc::new(engine), served, has_own_fraction };
    // Compose files often set a variable to nothing.
    let file = file.filter(|path| !path.is_empty());
    let mut ids: Vec<&String> = Vec::new();
    given.get_many(MODEL_ID).into_iter().flatten().for_each(|id| ids.extend((!ids.contains(&id)).then_some(id)));
    let has_first = file.is_none() || first.0.model.model_id.as_ref().is_some_and(|id| !id.is_empty());
    if ids.len() > 1 || !has_first {
        refuse_any(&OF_ONE_MODEL, given)?;
    }
    if !has_first {
        refuse_any(&OF_THE_FIRST, given)?;
    }

    let mut models = Vec::from_iter(has_first.then(|| settings(first, false)));
    for id in ids.into_iter().skip(1) {
        let (mut engine, served) = shared_flags(given);
        engine.model.model_id = Some(id.clone());
        models.push(settings((engine, served), false));
    }
    for entry in file.map(file::read).transpose()?.into_iter().flatten() {
        let has_own_fraction = entry.sets("cuda_memory_fraction");
        models.push(settings(entry.over(shared_flags(given))?, has_own_fraction));
    }
    check_names(&models).map(|()| models)
}

/// What the command line and the variables say of every model.
fn shared_flags(given: &ArgMatches) -> (EngineFlags, ServedFlags) {
    let mut shared = given.clone();
    [MODEL_ID].iter().chain(&OF_ONE_MODEL).chain(&OF_THE_FIRST).for_each(|id| _ = shared.try_clear_id(id));
    let flags = EngineFlags::from_arg_matches(&shared).and_then(|it| Ok((it, ServedFlags::from_arg_matches(&shared)?)));
    flags.expect("they were parsed once, and none that was taken out is required")
}

fn refuse_any(ids: &[&str], given: &ArgMatches) -> Result<(), LoadError> {
    let is_set = |id: &&&str| given.get_raw(id).into_iter().flatten().any(|value| !value.is_empty());
    let Some(id) = ids.iter().find(is_set) else { return Ok(()) };
    let key = id.replace('_', "-");
    let flag =
        if given.value_source(id) == Some(ValueSource::EnvVariable) { id.to_uppercase() } else { format!("--{key}") };
    Err(LoadError::new(
        format!("{flag} is for one model, and nothing says which"),
        format!("List the models in a --models-file, and give that one the key `{key}`."),
    ))
}

fn check_names(models: &[ModelSettings]) -> Result<(), LoadError> {
    let mut owners = HashMap::new();
    for (place, name) in
        models.iter().enumerate().flat_map(|(place, it)| it.names().into_iter().map(move |it| (place, it)))
    {
        if let Some(other) = owners.insert(name.clone(), place).filter(|&other| other != place) {
            return Err(LoadError::new(
                format!("models {} and {} are both called {name:?}", other + 1, place + 1),
                "Give each a `served-model-name` of its own in the --models-file.",
            ));
        }
    }
    for (place, model) in models.iter().enumerate() {
        for name in model.engine.model.adapters.named()?.into_keys() {
            let others = if models.iter().any(|it| it.names().contains(&name)) {
                "a model and an adapter"
            } else {
                "two adapters"
            };
            if owners.insert(name.clone(), place).is_some() {
                return Err(LoadError::new(
                    format!("{others} are both called `{name}`"),
                    "Give the adapter another name.",
                ));
            }
        }
    }
    Ok(())
}

//! What an adapter brings from its training: the weights that it belongs on, and the template that it knows.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use troupe_chat::{ChatError, checkpoint_template, standalone_template};
use troupe_model::{
    Checkpoint,
    hub::{Hub, Models},
    peft,
};

use crate::Origin;

/// Says why the adapter in `folder` does not belong on the model `name`, whose weights are `base`.
pub(crate) fn check_base(folder: &Path, name: &str, base: &Checkpoint) -> anyhow::Result<Option<String>> {
    let config = peft::Config::read(folder)?;
    let trained = config.base_model_name_or_path.unwrap_or_default();
    // A 4-bit copy has other bytes than its original, and QLoRA's adapters are meant for both.
    if [name, &trained].iter().any(|name| name.ends_with("-4bit")) && family(name) == family(&trained) {
        return Ok(None);
    }
    // Another program's adapter has only a name, which may lead to weights that are at hand.
    let at_hand = || {
        let cached = Hub::from_env().cached(&trained, config.revision.as_deref().unwrap_or("main"));
        let mut places = [PathBuf::from(&trained), folder.join(&trained), folder.join("..").join(&trained)]
            .into_iter()
            .chain(cached);
        places.find_map(|place| Checkpoint::open(&place).ok().filter(|_| !trained.is_empty())?.digest().ok())
    };
    let is_same = match Origin::read(folder)? {
        Some(origin) => origin.has_base(base)?,
        None if let Some(theirs) = at_hand() => theirs == base.digest()?,
        // A folder may be called anything, so only two names on the Hub can be told apart.
        None => [name, &trained].iter().any(|name| !is_on_hub(name)) || family(name) == family(&trained),
    };
    Ok((!is_same).then(|| {
        format!("this adapter was trained on other base weights than those of {name}; set model.name to {trained}, as it was then")
    }))
}

/// The template in `folder`, unless it has none or that of the `model`'s folder.
pub(crate) fn template(
    folder: &Path,
    model: &Path,
    arguments: &Map<String, Value>,
) -> Result<Option<String>, ChatError> {
    let brought = match checkpoint_template(folder) {
        Err(ChatError::NoTemplate(_)) => return Ok(None),
        found => found?,
    };
    let is_own =
        checkpoint_template(model).is_ok_and(|own| brought == own || brought == standalone_template(&own, arguments));
    Ok((!is_own).then_some(brought))
}

fn is_on_hub(name: &str) -> bool {
    name.matches('/').count() == 1 && !name.starts_with(['.', '/', '~'])
}

/// A model's name, without whoever mirrored or quantized it.
fn family(name: &str) -> String {
    let name = name.trim_end_matches('/').rsplit('/').next().unwrap_or(name).to_lowercase();
    name.trim_start_matches("meta-")
        .trim_end_matches("-4bit")
        .trim_end_matches("-bnb")
        .trim_end_matches("-unsloth")
        .into()
}

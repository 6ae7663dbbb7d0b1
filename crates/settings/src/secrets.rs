//! What of a run file may be stored or shown.

use troupe_input::secrets;

/// Removes from `[env.options]` as written, a mix's included, whatever may hold a credential.
pub fn remove_secrets(options: &mut toml::Table) {
    options.remove("headers");
    if let Some(toml::Value::Array(urls)) = options.get_mut("urls") {
        urls.retain(|url| url.as_str().is_some_and(|url| !url.contains(['@', '?'])));
    }
    options.retain(|name, value| !value.as_str().is_some_and(|value| secrets::is_secret(name, value)));
    if let Some(toml::Value::Table(reset)) = options.get_mut("reset") {
        remove_secret_arguments(reset);
    }
    // These hold the names of variables and fields.
    let names = ["header_variables", "rewards", "metrics", "reward_mode"];
    for (_, value) in options.iter_mut().filter(|(name, _)| !names.contains(&name.as_str())) {
        match value {
            toml::Value::Array(items) => {
                items.iter_mut().filter_map(toml::Value::as_table_mut).for_each(remove_secrets)
            }
            other => other.as_table_mut().into_iter().for_each(remove_secrets),
        }
    }
}

/// Among reset arguments, a list or a table may be a credential too.
fn remove_secret_arguments(arguments: &mut toml::Table) {
    arguments.retain(|name, value| match value {
        toml::Value::Array(items) => {
            items.iter_mut().filter_map(toml::Value::as_table_mut).for_each(remove_secret_arguments);
            !items.iter().any(|item| secrets::is_secret(name, item.as_str().unwrap_or_default()))
        }
        toml::Value::Table(inner) => {
            remove_secret_arguments(inner);
            !secrets::is_secret(name, "")
        }
        _ => true,
    });
}

//! The list of targets. Each also becomes a test.

mod agent;
mod chat;
mod conversation;
mod files;
mod judge;
mod maths;
mod model;
mod openenv;
mod replies;
mod settings;
mod weights;

use crate::Target;

/// `name: properties, seeds, mutants that the test checks;`
macro_rules! targets {
    ($($name:ident: $properties:expr, $seeds:expr, $cases:expr;)*) => {
        /// Every target.
        pub const TARGETS: &[Target] = &[$(Target { name: stringify!($name), seeds: $seeds, properties: $properties }),*];

        #[cfg(test)]
        mod tests {
            $(#[test]
            fn $name() {
                super::TARGETS.iter().find(|target| target.name == stringify!($name)).unwrap().test($cases);
            })*
        }
    };
}

targets! {
    weights: weights::codec, weights::seeds, 1000;
    model_config: model::config, model::config_seeds, 4000;
    safetensors: model::tensor_file, model::tensor_file_seeds, 1000;
    checkpoint: model::checkpoint, model::checkpoint_seeds, 1500;
    int8_model: model::int8_model, model::int8_seeds, 1500;
    adapter: model::adapter, model::adapter_seeds, 1500;
    chat_config: chat::config, chat::config_seeds, 200;
    messages: chat::messages, chat::message_seeds, 200;
    tool_calls: chat::tool_calls, chat::tool_call_seeds, 300;
    reply_form: chat::reply_form, chat::reply_form_seeds, 200;
    run_file: settings::run_file, settings::run_file_seeds, 1000;
    axis: settings::axis, settings::axis_seeds, 2000;
    devices: settings::devices, settings::device_seeds, 4000;
    env_options: settings::env_options, settings::env_options_seeds, 1000;
    address: settings::address, settings::address_seeds, 2000;
    rows: files::rows, files::row_seeds, 500;
    literal: files::literal, files::literal_seeds, 2000;
    layout: files::layout, files::layout_seeds, 300;
    number: files::number, files::number_seeds, 500;
    pattern: files::pattern, files::pattern_seeds, 300;
    maths: maths::answer, maths::seeds, 1000;
    tuner_rows: files::tuner_rows, files::tuner_row_seeds, 300;
    bril: files::bril, files::bril_seeds, 500;
    replies: replies::play, replies::seeds, 500;
    shell: replies::shell, replies::shell_seeds, 30;
    verdict: judge::verdict, judge::seeds, 2000;
    api_request: agent::request, agent::request_seeds, 2000;
    agent_reward: agent::reward, agent::reward_seeds, 2000;
    conversation: conversation::row, conversation::seeds, 2000;
    openenv_frame: openenv::frame, openenv::frame_seeds, 150;
    openenv_form: openenv::form, openenv::form_seeds, 150;
}

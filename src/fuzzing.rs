//! What the fuzzers in `fuzz/` run against this crate's parsers. Only they and the tests build it.
//!
//! Changes are made to a model with no target behind it, so no input opens a file or a port.

mod records;

use std::path::Path;
use std::sync::LazyLock;

use crc_fast::CrcAlgorithm;
use longbus_fuzzing::{Harness, mutate_json};
use serde_json::{Value, json};

pub use self::records::RECORDS;
use crate::config::{Command, Model, Object, file, import};
use crate::rpc::{self, Method, Params};
use crate::serve::effects::Effects;
use crate::serve::{Current, Server, state};

/// A series of JSON-RPC requests.
pub const RPC: Harness = Harness { run: rpc, seeds: rpc_seeds, mutate: mutate_json };
/// A file that nvmetcli or SPDK saved, or else our own TOML.
pub const IMPORT: Harness = Harness { run: import, seeds: import_seeds, mutate: mutate_json };
/// A state file, or the records of one.
pub const STATE: Harness = Harness { run: state, seeds: state_seeds, mutate: mutate_json };

const CALLS: &str = include_str!("fuzzing/calls.jsonl");

/// Answers the requests that only ask. It has a memory disk in a subsystem, and no listener.
static SERVER: LazyLock<Server> = LazyLock::new(|| {
    let text = "[[subsystem]]\nnqn = 'nqn.a'\nlisten = []\nnamespace = [{ disk = 'mem:1M' }]";
    let model = file::parse(text, Path::new("seed.toml")).unwrap().model;
    let effects = Effects::new(Default::default(), None, Default::default()).unwrap();
    Server::start(effects, None, &Default::default(), model, |_| true).unwrap()
});

fn documents(input: &[u8]) -> impl Iterator<Item = Value> {
    serde_json::Deserializer::from_slice(input).into_iter().map_while(Result::ok)
}

fn rpc(input: &[u8]) {
    let model = call_all(input).0;
    let saved = state::parse(&state_file(&records_of(&model))).unwrap();
    assert_eq!(saved.model, model, "a restart would change it");
    use_model(&model);
}

/// Returns the model that the requests make, and the errors of the changes that were refused.
fn call_all(input: &[u8]) -> (Model, Vec<String>) {
    let (mut current, mut errors) = (Current::default(), Vec::new());
    for request in documents(input) {
        let calls = request.as_array().map_or(std::slice::from_ref(&request), Vec::as_slice);
        let name = |call: &Value| call["method"].as_str().unwrap_or_default().to_owned();
        let harmless = |call| match rpc::method(&name(call)) {
            Some(Method::Change(_)) => false,
            Some(Method::Call(_)) => name(call).contains("_get_"),
            _ => true,
        };
        if calls.iter().all(harmless) {
            rpc::answer(&SERVER, request);
            continue;
        }
        for call in calls {
            let Some(Method::Change(plan)) = rpc::method(&name(call)) else { continue };
            let mut params = Params::new(call["params"].as_object().cloned().unwrap_or_default());
            let command = plan(&current, &mut params).and_then(|it| params.finish().map(|_| it));
            let before = current.model.clone();
            let applied = command.and_then(|command| match command {
                Command::Add(Object::Listener(listener)) => current.model.listen(listener),
                command => current.model.apply(command).inspect_err(|_| {
                    assert_eq!(current.model, before, "a refused change left something");
                }),
            });
            errors.extend(applied.err().map(|error| format!("{}: {error}", name(call))));
        }
    }
    (current.model, errors)
}

/// What a start and `longbus_get_config` do with a model. Either may refuse it.
fn use_model(model: &Model) {
    if let Ok(goal) = model.edited(&Model::default(), &Model::default()) {
        Model::default().steps_to(&goal, []);
    }
    if let Ok(toml) = file::to_toml(model) {
        let _ = file::parse(&toml, Path::new("fuzz.toml"));
    }
}

fn import(input: &[u8]) {
    match serde_json::from_slice(input) {
        Ok(saved) => drop(import::convert(&saved)),
        Err(_) => {
            let loaded = file::parse(&String::from_utf8_lossy(input), Path::new("fuzz.toml"));
            loaded.iter().for_each(|loaded| use_model(&loaded.model));
        }
    }
}

fn state(input: &[u8]) {
    for saved in [input, &state_file(input)].into_iter().flat_map(state::parse) {
        use_model(&saved.model);
        let _ = saved.model.edited(&saved.declared, &Model::default());
    }
}

fn records_of(model: &Model) -> Vec<u8> {
    format!("{}\n", json!({ "put": model.objects().collect::<Vec<_>>(), "declared": model })).into()
}

/// Puts a header with the right checksum before `records`.
fn state_file(records: &[u8]) -> Vec<u8> {
    let crc32c = crc_fast::checksum(CrcAlgorithm::Crc32Iscsi, records);
    let header = json!({ "version": 1, "bytes": records.len(), "crc32c": crc32c });
    [format!("{:127}\n", header.to_string()).as_bytes(), records].concat()
}

fn rpc_seeds() -> Vec<Vec<u8>> {
    vec![CALLS.into(), [CALLS, include_str!("fuzzing/later-calls.jsonl")].concat().into()]
}

fn import_seeds() -> Vec<Vec<u8>> {
    let calls: Vec<_> = documents(CALLS.as_bytes()).collect();
    let spdk = json!({ "subsystems": [{ "subsystem": "nvmf", "config": calls }] });
    let toml = file::to_toml(&call_all(CALLS.as_bytes()).0).unwrap();
    vec![spdk.to_string().into(), include_str!("fuzzing/nvmetcli.json").into(), toml.into()]
}

fn state_seeds() -> Vec<Vec<u8>> {
    let first = include_bytes!("serve/state-v1.jsonl");
    vec![first.into(), state_file(first), records_of(&call_all(CALLS.as_bytes()).0)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_request_harms_the_model() {
        rpc_seeds().iter().for_each(|seed| assert_eq!(call_all(seed).1, [""; 0]));
        RPC.run_seeded(200);
    }

    #[test]
    fn no_file_harms_the_importers() {
        for saved in import_seeds().iter().flat_map(|seed| serde_json::from_slice(seed)) {
            assert_eq!(import::convert(&saved).unwrap().1.lost, [""; 0]);
        }
        IMPORT.run_seeded(300);
    }

    #[test]
    fn no_state_file_harms_a_start() {
        state::parse(&state_seeds()[1]).unwrap();
        STATE.run_seeded(300);
    }

    /// The fuzzers build this crate from a manifest of their own.
    #[test]
    fn the_fuzzers_have_all_of_our_dependencies() {
        let read = |path| std::fs::read_to_string(path).unwrap().parse::<toml::Table>().unwrap();
        let [ours, theirs] = ["Cargo.toml", "fuzz/Cargo.toml"].map(read);
        for name in ours["dependencies"].as_table().unwrap().keys() {
            assert!(theirs["dependencies"].get(name).is_some(), "add {name} to fuzz/Cargo.toml");
        }
    }
}

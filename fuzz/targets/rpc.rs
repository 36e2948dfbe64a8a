#![no_main]

#[macro_use]
mod harness;

use longbus_fuzzing::{Harness, mutate_json};
use longbus_server::fuzzing::{rpc, rpc_seeds};

const HARNESS: Harness = Harness { run: rpc, seeds: rpc_seeds, mutate: mutate_json };

fuzz!(HARNESS);

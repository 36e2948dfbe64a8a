#![no_main]

#[macro_use]
mod harness;

use longbus_fuzzing::{Harness, mutate_json};
use longbus_server::fuzzing::{state, state_seeds};

const HARNESS: Harness = Harness { run: state, seeds: state_seeds, mutate: mutate_json };

fuzz!(HARNESS);

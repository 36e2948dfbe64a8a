#![no_main]

#[macro_use]
mod harness;

use longbus_fuzzing::{Harness, mutate_json};
use longbus_server::fuzzing::{import, import_seeds};

const HARNESS: Harness = Harness { run: import, seeds: import_seeds, mutate: mutate_json };

fuzz!(HARNESS);

#![no_main]

#[macro_use]
mod harness;

use longbus_fuzzing::{Harness, mutate_json};
use longbus_server::fuzzing::{hand_over, hand_over_seeds};

const HARNESS: Harness = Harness { run: hand_over, seeds: hand_over_seeds, mutate: mutate_json };

fuzz!(HARNESS);

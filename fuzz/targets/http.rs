#![no_main]

#[macro_use]
mod harness;

use longbus_fuzzing::{Harness, mutate_bytes};
use longbus_server::fuzzing::{request, request_seeds};

const HARNESS: Harness = Harness { run: request, seeds: request_seeds, mutate: mutate_bytes };

fuzz!(HARNESS);

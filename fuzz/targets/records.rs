#![no_main]

#[macro_use]
mod harness;

fuzz!(longbus::fuzzing::RECORDS);

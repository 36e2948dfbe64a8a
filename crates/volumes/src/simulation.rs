//! A pool under random I/O and calls, against a model, with a kill and a power cut at every step.
//!
//! One thread plays the hosts, the caller, the pool's thread and the disk, in an order that the seed
//! decides. After each step that a crash could tell from the last, both kinds of crash are made on a
//! copy of the disk, which is opened and read in full. Now and then the run itself goes on from one.

mod calls;
mod disk;
mod hosts;
mod model;
mod world;

use std::env;

use self::disk::Ignored;
use self::world::World;
use crate::port::Barrier;

const STEPS: usize = 1500;

/// Runs seeds until they have made so many crashes. Returns the first thing that went wrong.
fn simulate(first_seed: u64, crashes: u64, ignored: Option<Ignored>) -> Result<(), String> {
    let mut made = 0;
    for seed in first_seed.. {
        made += World::run(seed, STEPS, ignored).map_err(|why| format!("seed {seed}: {why}"))?;
        if made >= crashes {
            println!("{made} crashes in seeds {first_seed} to {seed}");
            break;
        }
    }
    Ok(())
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect("it is a number"))
}

#[test]
fn no_crash_loses_or_mixes_data() {
    simulate(setting("LONGBUS_SEED", 0), setting("LONGBUS_CRASHES", 8000), None).unwrap();
}

#[test]
#[ignore = "it takes minutes, and should be built optimised"]
fn a_million_crashes_lose_nothing() {
    simulate(setting("LONGBUS_SEED", 1000), 1_000_000, None).unwrap();
}

#[test]
fn no_flush_can_be_left_out() {
    let own = [Barrier::BeforeLabel, Barrier::AfterLabel, Barrier::AfterCopy, Barrier::AfterFormat];
    for ignored in own.map(Ignored::Own).into_iter().chain([Ignored::Hosts]) {
        let why =
            simulate(0, 100_000, Some(ignored)).expect_err(&format!("{ignored:?} is needless"));
        println!("without {ignored:?}, {why}");
        assert!(why.contains("power cut"), "{why}");
    }
}

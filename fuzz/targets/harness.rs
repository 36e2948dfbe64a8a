//! Shared by the targets.

/// Makes a fuzz target of a `longbus_fuzzing::Harness`, whose seeds start its corpus.
macro_rules! fuzz {
    ($harness:expr) => {
        libfuzzer_sys::fuzz_target!(
            init: {
                let corpus = concat!(env!("CARGO_MANIFEST_DIR"), "/corpus/", env!("CARGO_BIN_NAME"));
                $harness.plant(corpus.as_ref()).expect("cannot write the seeds");
                let abort = std::panic::take_hook();
                std::panic::set_hook(Box::new(move |panic| {
                    let artifacts = concat!(env!("CARGO_MANIFEST_DIR"), "/artifacts/", env!("CARGO_BIN_NAME"));
                    let folder = format!("{artifacts}/history-{}", std::process::id());
                    if let Err(error) = longbus_fuzzing::save_history(folder.as_ref()) {
                        eprintln!("cannot write {folder}: {error}");
                    }
                    abort(panic);
                }));
            },
            |input: &[u8]| ($harness.run)(input)
        );

        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], len: usize, max_len: usize, seed: u32| {
            static SEEDS: std::sync::LazyLock<Vec<Vec<u8>>> = std::sync::LazyLock::new($harness.seeds);
            let (mut random, mut input) = (fastrand::Rng::with_seed(seed.into()), data[..len].to_vec());
            let donor = &SEEDS[random.usize(..SEEDS.len())];
            ($harness.mutate)(&mut random, &mut input, donor);
            if random.bool() || input.len() > max_len {
                return libfuzzer_sys::fuzzer_mutate(data, len, max_len);
            }
            data[..input.len()].copy_from_slice(&input);
            input.len()
        });
    };
}

//! libFuzzer's entry point. `run` builds it and sets its two variables.

#![no_main]

use std::{env, fs, path::Path, sync::LazyLock};

use plait_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("PLAIT_FUZZ_TARGET").expect("PLAIT_FUZZ_TARGET is set");
    TARGETS.iter().find(|target| target.name == name).expect("the target is one of those in lib.rs")
});

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| (TARGET.run)(input));

fn write_seeds() {
    let corpus = env::var("PLAIT_FUZZ_CORPUS").expect("PLAIT_FUZZ_CORPUS is set");
    for (index, seed) in (TARGET.seeds)().iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).expect("the corpus folder is writable");
    }
}

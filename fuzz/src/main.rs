//! libFuzzer on the target that `ACCL_FUZZ_TARGET` names.
#![no_main]

use std::sync::LazyLock;

use accl_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("ACCL_FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("ACCL_FUZZ_TARGET must name a folder of corpus/")
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET.run(input));

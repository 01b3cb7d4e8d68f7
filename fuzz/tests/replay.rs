//! Runs each fuzz target on its finds, on its seeds, and on seeded mutations of those.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use accl_fuzz::{TARGETS, Target};
use fastrand::Rng;
use libtest_mimic::{Arguments, Failed, Trial};

const MUTATIONS: usize = 400;

/// One input that takes this long has hung, even on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(60);

/// Numbers at which code tends to break, for formats of text.
const EDGES: [&str; 8] = ["0", "1", "-1", "255", "65536", "4294967295", "18446744073709551615", "1e308"];

fn main() {
    let mut trials: Vec<_> =
        TARGETS.iter().map(|target| Trial::test(target.name, || replay(target))).collect();
    trials.push(Trial::test("every_folder_has_a_target", || {
        let folders =
            ["corpus", "finds"].into_iter().flat_map(|name| fs::read_dir(root().join(name))).flatten();
        let mut names = folders.map(|folder| folder.unwrap().file_name());
        assert_eq!(names.find(|name| TARGETS.iter().all(|target| name != target.name)), None);
        Ok(())
    }));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn replay(target: &'static Target) -> Result<(), Failed> {
    let (seeds, finds) = (inputs("corpus", target), inputs("finds", target));
    assert!(!seeds.is_empty(), "it has no seeds");
    let (mut rng, mut all) = (Rng::with_seed(0), [finds, seeds].concat());
    let originals = all.len();
    for index in 0..MUTATIONS {
        all.push(mutated(all[index % originals].clone(), &mut rng));
    }

    let (done, progress) = mpsc::channel();
    let inputs = all.clone();
    thread::spawn(move || inputs.iter().map(|input| target.run(input)).try_for_each(|()| done.send(())));
    for input in all {
        if let Err(error) = progress.recv_timeout(PATIENCE) {
            let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("fuzz-{}", target.name));
            fs::write(&file, input)?;
            let what = if error == mpsc::RecvTimeoutError::Timeout { "hangs" } else { "panics" };
            return Err(format!("it {what} on the input that is now in {}", file.display()).into());
        }
    }
    Ok(())
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn inputs(folder: &str, target: &Target) -> Vec<Vec<u8>> {
    let entries = fs::read_dir(root().join(folder).join(target.name)).into_iter().flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files.iter().map(|file| fs::read(file).unwrap()).collect()
}

fn mutated(mut bytes: Vec<u8>, rng: &mut Rng) -> Vec<u8> {
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..=bytes.len());
        let end = bytes.len().min(at + (1 << rng.u32(..7)));
        let (replaced, with) = match rng.u8(..6) {
            0 => (at..end, Vec::new()),
            1 => (at..at, bytes[at..end].to_vec()),
            2 => (at..end, vec![[0, 0xff][rng.usize(..2)]; end - at]),
            3 => (at..bytes.len().min(at + 1), vec![rng.u8(..)]),
            _ => {
                let start = at + bytes[at..].iter().take_while(|byte| !byte.is_ascii_digit()).count();
                let digits = bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
                (start..start + digits, EDGES[rng.usize(..EDGES.len())].into())
            }
        };
        bytes.splice(replaced, with);
    }
    bytes
}

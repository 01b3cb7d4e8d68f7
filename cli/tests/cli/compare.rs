//! `accl compare`. Every time in this file is made up, and so is every file that it writes.

use std::fs;

use tempfile::TempDir;

use crate::{accl, assert_ends, text};

const MADE_UP: &str = "# Made up for a test: nothing here was measured\n";
const HEADER: &str = "op,ranks,count,median_us,dtype,wire_dtype,function,schedule,transport,shared_buffers,platform,hosts,format";

/// A folder with `cpu.csv`, in which two ranks take 10, 20 and 40 us for 1, 4 and 16 KiB.
struct Results(TempDir);

impl Results {
    fn new() -> Self {
        let results = Self(tempfile::tempdir().unwrap());
        results.write("cpu.csv", &ours("cpu", 1.0));
        results
    }

    fn write(&self, name: &str, lines: &str) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{MADE_UP}{lines}")).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// What the command prints, with single spaces.
    #[track_caller]
    fn compare(&self, arguments: &str) -> String {
        let output = accl(&format!("compare {arguments}")).current_dir(&self.0).output().unwrap();
        assert_ends(&output, 0, "");
        text(&output.stdout).split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    fn assert_refused(&self, arguments: &str, message: &str) {
        assert_ends(
            &accl(&format!("compare {arguments}")).current_dir(&self.0).output().unwrap(),
            2,
            message,
        );
    }
}

fn ours(platform: &str, slowness: f64) -> String {
    let mut csv = format!("{HEADER}\n");
    for (op, blocks) in [("allreduce", 1), ("gather", 2), ("bcast", 1), ("pingpong", 1)] {
        for (bytes, us) in [(1024, 10.0), (4096, 20.0), (16384, 40.0)] {
            let (count, us) = (bytes / 4 / blocks, us * slowness);
            csv += &format!("{op},2,{count},{us},f32,f32,,tuned,tcp,false,{platform},1,1\n");
        }
    }
    csv
}

/// Lines of a Coyote log: `rank`'s repetitions at one size.
fn logged(op: &str, rank: usize, size: usize, times: &[f64]) -> String {
    let line = |us| format!("{op},2,{rank},2,{size},4194304,4194304,4096,{us:.6},0.000000,host,eager,tcp\n");
    times.iter().map(line).collect()
}

#[track_caller]
fn assert_holds(shown: &str, parts: &[&str]) {
    for part in parts {
        assert!(shown.contains(part), "expected {part:?} in {shown:?}");
    }
}

#[test]
fn coyote_logs_give_the_median_of_the_slowest_rank_and_a_crossover() {
    let results = Results::new();
    for (rank, small, large) in [(0, [20.0, 2.0, 900.0], [5.0; 3]), (1, [3.0, 19.0, 4.0], [10.0; 3])] {
        let lines = logged("allreduce", rank, 1024, &small) + &logged("allreduce", rank, 4096, &large);
        results.write(&format!("logs/accl{rank}.log"), &lines);
    }
    results.write("logs/accl_send0.log", "Json request");
    let shown = results.compare("cpu.csv logs");
    assert_holds(
        &shown,
        &[
            "logs/accl*.log (FPGA, engine time; tcp, eager, host memory",
            "1024 10.00 20.00 0.50 4096 20.00 10.00 2.00 FPGA offload overtakes the CPU at about 2.0 KiB \
             (interpolated between 1 KiB and 4 KiB).",
            "Engine time is set beside host wall time",
            "CPU ranks on one host cross no network",
            "Left out, with nothing to set against: pingpong",
        ],
    );
    assert_eq!(results.compare("cpu.csv logs/accl1.log logs/accl0.log"), shown);
    assert_holds(&results.compare("cpu.csv logs/accl0.log"), &["lacks the times of some ranks"]);
}

#[test]
fn a_gather_is_timed_at_its_root_and_sized_by_all_its_blocks() {
    let results = Results::new();
    results.write("accl0.log", &(logged("gather", 0, 512, &[5.0]) + &logged("gather", 0, 4096, &[20.0])));
    results.write("accl1.log", &logged("gather", 1, 512, &[2.0, 70.0, 80.0]));
    assert_holds(
        &results.compare("cpu.csv accl0.log accl1.log"),
        &[
            "1024 10.00 5.00 2.00 4096 20.00 ~12.60 1.59 8192 ~28.28 20.00 1.41 FPGA offload is faster than the \
             CPU at every size compared, from 1 KiB to 8 KiB.",
            "A time marked ~ is interpolated",
        ],
    );
    results.assert_refused("cpu.csv accl1.log", "lacks a time of its root");
}

#[test]
fn upstreams_bench_csv_needs_its_ranks_and_platform_stated() {
    let results = Results::new();
    for (rank, ns) in [(0, 15000), (1, 25000)] {
        let lines =
            format!("Test,Param,Cycles\nbenchmark_broadcast/4,8,{ns}\nbenchmark_sendrecv/6,10,{ns}\n");
        results.write(&format!("profile_{rank}.csv"), &lines);
    }
    for flags in ["", "--ranks 2", "--platform hardware", "--ranks 2 --platform hardware,emulator"] {
        results.assert_refused(&format!("cpu.csv . {flags}"), "give --ranks N and --platform");
    }
    results.assert_refused("cpu.csv . --ranks 1 --platform hardware", "a file of rank 1, but --ranks is 1");
    assert_holds(
        &results.compare("cpu.csv . --ranks 2 --platform hardware"),
        &["4096 20.00 25.00 0.80", "1024 10.00 25.00 0.40 FPGA offload never overtakes the CPU", "only once"],
    );
}

#[test]
fn emulator_time_is_never_shown_as_fpga_time() {
    let results = Results::new();
    results.write("profile_0.csv", "Test,Param,Cycles\nbenchmark_allreduce/4,8,1000\n");
    results.write("mixed.csv", &ours("emulator", 0.1));
    results.write(
        "mixed.log",
        "bcast,2,0,16,1024,1024,1024,4096,1.5,0.0,host,firmware,emulator-emulator-tcp-f32\n",
    );
    for other in ["profile_0.csv --ranks 2 --platform emulator", "mixed.csv", "mixed.log"] {
        let shown = results.compare(&format!("cpu.csv {other} --latency-plot l.svg --csv r.csv"));
        assert_holds(&shown, &["No verdict"]);
        for shown in [shown, results.read("l.svg"), results.read("r.csv")] {
            assert_holds(&shown, &["(emulator, "]);
            assert!(
                !shown.replace("says nothing about the speed of an FPGA", "").contains("FPGA"),
                "{shown}"
            );
        }
    }
    results.assert_refused("cpu.csv mixed.csv --platform hardware", "these files say both themselves");
}

#[test]
fn two_cpu_results_compare_and_file_names_stay_text() {
    let (results, name) = (Results::new(), "=a,\"<b>&\u{1}.csv");
    results.write(name, &ours("cpu", 0.5));
    let shown =
        results.compare(&format!("cpu.csv {name} --csv r.csv --latency-plot l.svg --bandwidth-plot b.svg"));
    assert_holds(&shown, &["16384 40.00 20.00 2.00 The other is faster than the baseline at every size"]);
    assert_holds(
        &results.read("r.csv"),
        &["gather,2,4,1024,10.0000,5.0000,2.0000,,", r#","./=a,""<b>&\u{1}.csv (CPU"#],
    );
    for (plot, unit) in [("l.svg", "Time (µs)"), ("b.svg", "Bandwidth (GB/s)")] {
        assert_holds(
            &results.read(plot),
            &[r"./=a,&quot;&lt;b&gt;&amp;\u{1}.csv", unit, "gather, 2 ranks", "16 KiB"],
        );
        assert_eq!(results.read(plot).matches("<polygon").count(), 2 * (1 + 4 * 3), "a marker for each time");
    }
    results.assert_refused(&format!("cpu.csv {name} --csv ./cpu.csv"), "is named twice");
}

#[test]
fn files_that_a_spreadsheet_saved_read_the_same() {
    let results = Results::new();
    let profile = "Test,Param,Cycles\nbenchmark_allreduce/4,8,12000000\n".to_owned();
    for (clean, flags) in [
        (ours("cpu", 0.55), ""),
        (logged("bcast", 0, 1024, &[1.25, 2.5]), ""),
        (profile, "--ranks 2 --platform hardware"),
    ] {
        results.write("other.csv", &clean);
        let expected = results.compare(&format!("cpu.csv other.csv {flags}"));
        for saved in [
            format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n")),
            format!("Made-up results\n,,\n{}", clean.to_uppercase()),
            clean.replace(',', ";").replace('.', ","),
            clean.replace(',', " \t").replace("12000000", "1.2E+07"),
            clean.repeat(2),
        ] {
            fs::write(results.0.path().join("other.csv"), &saved).unwrap();
            let shown = results.compare(&format!("cpu.csv other.csv {flags}"));
            assert_eq!(shown.split("Bytes are").next(), expected.split("Bytes are").next(), "{saved}");
        }
    }
}

#[test]
fn names_of_files_and_platforms_may_be_in_any_letter_case() {
    let results = Results::new();
    for rank in 0..2 {
        results
            .write(&format!("fpga/PROFILE_{rank}.CSV"), "Test,Param,Cycles\nbenchmark_allreduce/4,8,5000\n");
    }
    let shown = results.compare("cpu.csv fpga --ranks 2 --platform Hardware");
    assert_holds(&shown, &["fpga/PROFILE_*.CSV (FPGA", "1024 10.00 5.00 2.00"]);
}

#[test]
fn bad_input_is_refused_with_its_place() {
    let (results, line) = (Results::new(), logged("bcast", 0, 1024, &[2.0]));
    for (lines, message) in [
        (format!("{line}\nbcast,2,0,2,10"), "bad: line 4: expected 13 fields, and found 5"),
        (format!("bcast,2,0,2,10\n{line}"), "known format"),
        (line.replace("2.000000", "fast"), "line 2: execution_time is \"fast\""),
        (line.replace(',', "\t").replace("2.000000", "2,500"), "a decimal comma only between semicolons"),
        (line.replace("1024", "\"1,024\""), "size is \"1,024\": write numbers without thousands"),
        (line.replace("2.000000", "-2"), "-2.0 us is not the time of a call"),
        (line.replace("2.000000", "0"), "no time above zero"),
        (line.replace("1024", "0"), "0 is not a count"),
        (line.replace("2,0,", "2,2,"), "2 ranks have no rank 2"),
        (line.replace("2,0,", "8,0,"), "the rest have: bcast, 8 ranks"),
        (line.replace("tcp", "tc"), "the stack \"tc\""),
        ("Test,Param,Cycles\nbenchmark_gather/0,1024,5\n".into(), "Param 1024 is not log2"),
        (ours("cpu", 1.0).replace(",1\n", ",2\n"), "format 2 is from a later release"),
    ] {
        results.write("bad", &lines);
        results.assert_refused("cpu.csv bad", message);
    }
    results.assert_refused("cpu.csv", "these files are one run");
    results.assert_refused("cpu.csv missing.csv", "missing.csv: No such file");
    results.assert_refused("cpu.csv /dev/zero", "larger than 64 MiB");
}

#[test]
fn files_of_format_1_still_open() {
    let results = Results::new();
    fs::write(results.0.path().join("1.csv"), include_str!("../results/format-1.csv")).unwrap();
    fs::write(results.0.path().join("1.json"), include_str!("../results/format-1.json")).unwrap();
    let shown = results.compare("1.csv 1.json");
    assert_eq!(shown.matches("The other is level with the baseline").count(), 4, "{shown}");
    assert_holds(&shown, &["1.json (CPU, wall time; tcp, tuned, f32, 1 host)", "65536 12.53 12.53 1.00"]);
}

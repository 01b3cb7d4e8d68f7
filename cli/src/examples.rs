//! Checks the examples in the help of the binary that includes this module.

use clap::{Command, CommandFactory};

use crate::Cli;

#[test]
fn every_command_has_examples_that_parse() {
    let root = Cli::command();
    root.clone().debug_assert();
    check(&root, &root, &[root.get_name()]);
}

/// Checks `command`, which the words of `path` start, and the commands below it.
fn check(root: &Command, command: &Command, path: &[&str]) {
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let examples = help.lines().skip_while(|line| !line.starts_with("Example")).skip(1);
    let mut shown = false;
    for example in examples.take_while(|line| line.starts_with("  ")) {
        let words = shlex::split(example).unwrap_or_else(|| panic!("a shell cannot read {example}"));
        for words in words.split(|word| ["&", "&&", "|", ">", "<"].contains(&word.as_str())) {
            // A launcher may come first, and `accl run` may start `accl` again.
            for start in (0..words.len()).filter(|&start| words[start] == path[0]) {
                if let Err(error) = root.clone().try_get_matches_from(&words[start..]) {
                    panic!("{example}\n{error}");
                }
                shown |= words[start..].iter().take(path.len()).eq(path);
            }
        }
    }
    assert!(shown, "the help of `{}` has no example of it", path.join(" "));
    for below in command.get_subcommands().filter(|below| !below.is_hide_set()) {
        check(root, below, &[path, &[below.get_name()]].concat());
    }
}

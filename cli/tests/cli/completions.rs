//! `accl completions`.

use std::process::Command;

use crate::{accl, assert_ends, text};

/// What bash offers for the last of `words`.
fn offered(words: &str) -> String {
    let script = accl("completions Bash").output().unwrap();
    assert_ends(&script, 0, "");
    let ask = r#"COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _accl accl "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}""#;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{}\n{ask}", text(&script.stdout))).unwrap();
    let output = Command::new("bash").arg(file.path()).args(words.split(' ')).output().unwrap();
    text(&output.stdout).trim().into()
}

#[test]
fn bash_completes_commands_and_flags_but_no_hidden_command() {
    assert_eq!(offered("accl conf"), "conform");
    assert_eq!(offered("accl bench --shar"), "--shared-buffers");
    assert_eq!(offered("accl superv"), "");
}

//! Reaching a host through the user's own `ssh`, with their configuration, keys and known hosts.

use std::fs::File;
use std::process;

use anyhow::{Context, Result, ensure};

use super::Host;
use crate::plan_file::Remote;

pub fn connect(role: &str, remote: &Remote, with_plait: bool) -> Result<Host> {
    let Some(destination) = &remote.ssh else { return Host::local(role, None) };
    let ssh = |script: &str| shell(Some(remote), script);
    let start = || {
        if let Some(program) = &remote.program {
            return Host::start(role, ssh(&format!("exec {} agent", quote(program))), None);
        }
        let copy = |program: File, script: &str| -> Result<String> {
            let output = ssh(script).stdin(program).output().context("cannot run ssh")?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
            Ok(String::from_utf8_lossy(&output.stdout).lines().last().unwrap_or_default().to_owned())
        };
        let own = std::env::current_exe()?;
        let script = r#"set -e; d=$(mktemp -d); cat >"$d/plait-bench"; chmod +x "$d/plait-bench"; echo; echo "$d""#;
        let folder = quote(&copy(File::open(&own)?, script)?);
        if let Some(plait) = File::open(own.with_file_name("plait")).ok().filter(|_| with_plait) {
            copy(plait, &format!("set -e; cat >{folder}/plait; chmod +x {folder}/plait"))?;
        }
        // The agent removes the copies itself; this covers one that cannot start.
        let script = format!("{folder}/plait-bench agent --copied || {{ rm -rf {folder}; exit 1; }}");
        Host::start(role, ssh(&script), None)
            .context("the copy of plait-bench does not run there; install one, and name it in `program`")
    };
    start().with_context(|| format!("cannot reach the {role} with `ssh {}`", destination.trim()))
}

/// Starts a second agent on the machine of `host`, in a new network namespace.
pub fn new_namespace(role: &str, remote: Option<&Remote>, host: &Host) -> Result<Host> {
    let script = format!("exec unshare -n {} agent", quote(&host.facts().program.to_string_lossy()));
    Host::start(role, shell(remote, &script), None)
}

/// The command that runs `script` on a host, which may be this machine.
fn shell(remote: Option<&Remote>, script: &str) -> process::Command {
    let Some(Remote { ssh: Some(destination), ssh_options, .. }) = remote else {
        let mut shell = process::Command::new("/bin/sh");
        shell.args(["-c", script]);
        return shell;
    };
    let mut ssh = process::Command::new("ssh");
    // The first value of an option wins, so the plan's come first. A run is unattended, so nothing may prompt.
    ssh.args(ssh_options.iter().map(|option| &option.0));
    ssh.args(["-T", "-oBatchMode=yes", "-oConnectTimeout=15", "-oServerAliveInterval=15", "--", destination.trim()]);
    // The login shell may not be a POSIX one.
    ssh.arg(format!("sh -c {}", quote(script)));
    ssh
}

/// One word for a POSIX shell.
fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_word_survives_two_shells() {
        let word = "it's $HOME; `x` \"y\" \\";
        let script = format!("sh -c {}", quote(&format!("printf %s {}", quote(word))));
        assert_eq!(process::Command::new("sh").args(["-c", &script]).output().unwrap().stdout, word.as_bytes());
    }
}

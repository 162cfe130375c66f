//! `copy`: one file from the client's memory to the server's, with `plait cp` or scp.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context as _, Result};

use super::interface::{BUFFER, BuiltIn, Context, DELAY, FLOW_RATE, RATE, Runner, transfer_time};
use super::need::Need;
use super::tunnel::plait;
use crate::axis::{Axis, Kind, Settings};
use crate::host::{COMMAND_TIMEOUT, Command, Host, Process, command};
use crate::message::skip;
use crate::metric::Better::{Higher, Lower};
use crate::metric::{Metric, Sample};
use crate::testbed::{HostPair, Side};
use crate::workloads::Workload;

pub static TOOL: BuiltIn = BuiltIn {
    name: "copy",
    about: "One file from the client's memory to the server's",
    axes: &[
        Axis::new("program", Kind::Choice(&["plait", "scp"]), "plait", "scp uses AES-128-GCM, its fastest"),
        Axis::new("size", Kind::Size(1, 1 << 40), "500MB", "of the file"),
        DELAY,
        RATE,
        FLOW_RATE,
        BUFFER,
    ],
    metrics: &[Metric::new("throughput", "B/s", Higher), Metric::new("time", "s", Lower)],
    networked: true,
    needs: |settings| match settings.text("program") {
        "plait" => Need::on_both(&["plait"]),
        _ => {
            vec![Need::known(Side::Server, "sshd"), Need::known(Side::Client, "ssh"), Need::known(Side::Client, "scp")]
        }
    },
    preparation: Duration::from_secs(1),
    time,
    prepare,
};

fn time(settings: &Settings, _: Duration) -> Duration {
    transfer_time(settings, if settings.text("program") == "plait" { 4 } else { 1 }, 4_000_000_000)
}

fn prepare(context: &Context) -> Result<Runner> {
    let pair = context.testbed.pair(context.link_shape(), None)?;
    let size = context.settings.number("size");
    let (source, folder) =
        (pair.client.payload(size)?, pair.server.memory_path(&format!("inbox{}", context.testbed.serial())));
    pair.server.run(command!["mkdir", folder])?;
    let (mut tunnel, mut sshd) = (None, None);
    let copy = if context.settings.text("program") == "plait" {
        let server_tables =
            format!("[[share]]\nname = 'inbox'\ndir = {folder:?}\nchannel = 'data'\nwrite = ['client']\n");
        let changes = plait::Changes { server_tables, streams_only: true, ..Default::default() };
        let (sites, plait) = plait::start(context, Rc::clone(&pair), &changes)?;
        tunnel = Some(sites);
        plait.args(["cp", &source, &format!("{}:inbox/file", plait::SERVER)])
    } else {
        let (server, scp, user) = start_sshd(context, &pair)?;
        sshd = Some(server);
        scp.args([source, format!("{user}@[{}]:{folder}/file", pair.address)])
    };

    let timeout = 10 * time(&context.settings, Duration::ZERO) + COMMAND_TIMEOUT;
    let consume = pair.server.workload(&Workload::Consume { path: format!("{folder}/file").into(), size });
    Ok(Box::new(move |_| {
        let _servers = (&tunnel, &sshd);
        let seconds = pair.client.spawn(copy.clone())?.finish(timeout)?.elapsed.as_secs_f64();
        pair.server.spawn(consume.clone())?.finish(timeout).context("invalid: the copy is wrong")?;
        Ok(Sample::default().with("throughput", size as f64 / seconds).with("time", seconds))
    }))
}

/// Starts an sshd that admits one throwaway key, for file transfer alone. Also returns its scp command and its user.
fn start_sshd(context: &Context, pair: &HostPair) -> Result<(Process, Command, String)> {
    let (server, client) = (&pair.server, &pair.client);
    if server.facts().confined {
        return skip("sshd does not run in a user namespace");
    }
    let name = format!("ssh{}", context.testbed.serial());
    let new_key = |host: &Host| {
        let path = host.path(&name);
        host.run(command!["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path])?;
        anyhow::Ok((host.read(format!("{path}.pub"))?, path))
    };
    let ((host_public, host_key), (user_public, user_key)) = (new_key(server)?, new_key(client)?);
    let endpoint = pair.endpoint(server.free_port()?);
    let authorized = server.write(&format!("{name}.authorized"), format!("restrict {user_public}"))?;
    let settings = format!(
        "ListenAddress {endpoint}\nHostKey {host_key:?}\nAuthorizedKeysFile {authorized:?}\nAuthenticationMethods publickey\n\
         StrictModes no\nPidFile none\nUsePAM {}\nSubsystem sftp internal-sftp\nForceCommand internal-sftp\n",
        if server.facts().root { "yes" } else { "no" },
    );
    if server.facts().root {
        // Its service makes this folder, and here no service may be running.
        server.run(command!["mkdir", "-p", "/run/sshd"])?;
    }
    let sshd = command!["sshd", "-D", "-e", "-f", server.write(&format!("{name}.conf"), settings)?];
    let sshd = server.serve(sshd.env(&context.env), endpoint.port())?;

    let known = client.write(&format!("{name}.known"), format!("bench {host_public}"))?;
    let scp = command!["scp", "-s", "-q", "-B", "-F", "none", "-P", endpoint.port(), "-i", user_key]
        .args(["-c", "aes128-gcm@openssh.com"])
        .args(["-oIdentitiesOnly=yes", "-oHostKeyAlias=bench", &format!("-oUserKnownHostsFile={known}")]);
    Ok((sshd, scp.env(&context.env), server.run(command!["id", "-un"])?.trim().to_owned()))
}

//! `aes-steps`: AES's four round steps on one thread, or each on a thread of its own.

use std::time::Duration;

use anyhow::Result;

use super::interface::{BuiltIn, Context, Runner, percent_of_a_core};
use crate::axis::{Axis, Kind};
use crate::host::COMMAND_TIMEOUT;
use crate::metric::Better::{Higher, Neither};
use crate::metric::{Metric, Sample};
use crate::testbed::Side;
use crate::workloads::Workload;
use crate::workloads::pipeline::Timing;

pub static TOOL: BuiltIn = BuiltIn {
    name: "aes-steps",
    about: "Textbook AES-128, with its four round steps on one thread or on four",
    axes: &[
        Axis::new("threads", Kind::Choice(&["1", "4"]), "4", "4: one for each step"),
        Axis::new("blocks", Kind::Count(1, 1 << 20), "1", "handed from step to step at once"),
    ],
    metrics: &[
        Metric::new("throughput", "B/s", Higher),
        Metric::new("predicted_speedup", "times", Neither),
        Metric::new("add_round_key", "ns", Neither),
        Metric::new("sub_bytes", "ns", Neither),
        Metric::new("shift_rows", "ns", Neither),
        Metric::new("mix_columns", "ns", Neither),
        Metric::new("cpu", "%", Neither),
    ],
    networked: false,
    needs: |_| Vec::new(),
    preparation: Duration::ZERO,
    time: |_, duration| duration + Duration::from_millis(40),
    prepare,
};

fn prepare(context: &Context) -> Result<Runner> {
    let (host, env) = (context.testbed.host(Side::Server)?, context.env.clone());
    let (pipelined, blocks) = (context.settings.text("threads") == "4", context.settings.number("blocks") as usize);
    Ok(Box::new(move |duration| {
        let workload = host.workload(&Workload::AesSteps { pipelined, blocks, duration }).env(&env);
        let Timing { bytes, elapsed, cpu, step_ns: steps } =
            host.spawn(workload)?.result(duration + COMMAND_TIMEOUT)?;
        // The paper's equation 10: a pipeline runs at the pace of its slowest step.
        let predicted = steps.iter().sum::<f64>() / steps.into_iter().fold(0.0, f64::max);
        let sample = Sample::default().with("throughput", bytes as f64 / elapsed.as_secs_f64());
        let names = ["add_round_key", "sub_bytes", "shift_rows", "mix_columns"];
        let sample = names.into_iter().zip(steps).fold(sample, |sample, (name, time)| sample.with(name, time));
        Ok(sample.with("predicted_speedup", predicted).with("cpu", percent_of_a_core(cpu, elapsed)))
    }))
}

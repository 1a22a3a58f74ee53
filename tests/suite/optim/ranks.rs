//! Two processes share one GPU, and NCCL joins them over the loopback.

use std::net::TcpListener;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use rstest::rstest;
use tch::{Device, Kind};
use tch_ops::optim::{CapturedStep, Optimizer, ProcessGroup, Sgd};

use super::{batch, loss, network, snapshot};
use crate::support::{assert_error, assert_within, in_own_process, own_gpu, test_name};

/// Runs the calling test as two ranks, and gives `None`. In those it gives their group.
fn as_two_ranks(timeout: u64) -> Option<ProcessGroup> {
    if env::var_os("RANK").is_some() {
        return Some(ProcessGroup::from_env(Duration::from_secs(timeout)).unwrap());
    }
    let (_gpu, name) = (own_gpu(), test_name());
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let run = |rank: &str| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--include-ignored", "--exact", &name]);
        command.envs([("RANK", rank), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "2"), ("NCCL_HOSTID", rank)]);
        command.envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port), ("NCCL_SOCKET_IFNAME", "lo")]);
        // If dumps were on, libtorch's monitor would mostly see a failure before the abort, and sleep a minute.
        command.envs([("TORCH_NCCL_COORD_CHECK_MILSEC", "1"), ("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", "60")]);
        let output = command.envs([("NCCL_IB_DISABLE", "1"), ("NCCL_NET", "Socket")]).output().unwrap();
        let log = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && (rank == "1" || log.contains(" 1 passed")), "rank {rank}: {log}");
    };
    thread::scope(|scope| drop(["0", "1"].map(|rank| scope.spawn(move || run(rank)))));
    None
}

#[test]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn two_ranks_reach_the_weights_of_a_doubled_batch() {
    let Some(group) = as_two_ranks(120) else { return };
    let (rank, [store, alone]) =
        (group.rank() as i64, [(); 2].map(|()| network(Kind::Double, group.device())));
    let _ = store.variables()["linear"].detach().g_add_scalar_(rank);
    let [mut optimizer, mut reference] =
        [&store, &alone].map(|store| Optimizer::new(store, Sgd::new(0.125).momentum(0.5)).unwrap());
    optimizer.distribute(&group).unwrap();
    let mut captured = CapturedStep::new(optimizer, |batch| Ok(loss(&store, &batch[0])));
    for step in 0..12 {
        let both = batch(if step == 8 { 6 } else { 8 }, step, &store);
        let _ = captured.run(&[&both.chunk(2, 0)[rank as usize]]).unwrap();
        reference.backward_step(&loss(&alone, &both)).unwrap();
    }
    assert_within("variables", &snapshot(&store), &snapshot(&alone), 1e-10);
}

/// Step 2 is an ordinary one, and step 6 a replay.
#[rstest]
#[cfg_attr(not(has_gpu), ignore = "needs a GPU")]
fn a_rank_that_dies_gives_the_other_an_error(#[values(2, 6)] last: u64) {
    let Some(group) = as_two_ranks(20) else { return };
    let store = network(Kind::Float, group.device());
    let mut optimizer = Optimizer::new(&store, Sgd::new(0.125)).unwrap();
    optimizer.distribute(&group).unwrap();
    let mut captured = CapturedStep::new(optimizer, |batch| Ok(loss(&store, &batch[0])));
    let mut last_answer = Instant::now();
    let result = (0..20).try_for_each(|step| {
        let _ = captured.run(&[batch(4, step, &store)])?.f_double_value(&[])?;
        if step <= last {
            last_answer = Instant::now();
        }
        if step == last && group.rank() == 1 {
            // SAFETY: it ends the process, with none of the clean-up that would tell the other rank.
            unsafe { libc::_exit(0) }
        }
        Ok::<(), tch_ops::Error>(())
    });
    assert!(result.is_err());
    let folder = tempfile::tempdir().unwrap();
    assert_error(captured.optimizer().save(folder.path().join("run")), &["another rank"]);
    drop(captured);
    drop(group);
    assert!(last_answer.elapsed() < Duration::from_secs(60), "the group outlasts its timeout by far");
}

#[test]
fn without_torchrun_a_process_is_its_own_group() {
    let (group, store) = (ProcessGroup::from_env(Duration::MAX).unwrap(), network(Kind::Float, Device::Cpu));
    assert_eq!((group.rank(), group.size(), group.device()), (0, 1, Device::cuda_if_available()));
    Optimizer::new(&store, Sgd::new(0.5)).unwrap().distribute(&group).unwrap();
}

#[rstest]
#[case(&[("RANK", "0")], "WORLD_SIZE is not set")]
#[case(&[("RANK", "one"), ("WORLD_SIZE", "2")], "RANK must be a whole number")]
#[case(&[("RANK", "2"), ("WORLD_SIZE", "2")], "below WORLD_SIZE")]
#[case(&[("RANK", "1"), ("WORLD_SIZE", "2")], "MASTER_ADDR is not set")]
fn a_bad_environment_is_named(#[case] settings: &[(&str, &str)], #[case] cause: &str) {
    if in_own_process(settings) {
        assert_error(ProcessGroup::from_env(Duration::from_secs(1)), &[cause]);
    }
}

//! Runs compiler commands in parallel, skipping those whose object is up to date.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, mpsc};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

pub struct Job {
    command: Mutex<Command>,
    /// The command as text: a changed flag makes the object stale.
    line: String,
    pub object: PathBuf,
}

impl Job {
    pub fn new(mut command: Command, source: &Path, out: &Path) -> Self {
        let object =
            out.join(source.strip_prefix(out).unwrap_or(source).to_string_lossy().replace('/', "-") + ".o");
        command.args(["-MD", "-MF"]).arg(object.with_extension("d"));
        command.arg("-c").arg(source).arg("-o").arg(&object);
        let line = format!("{:?} {:?}", command.get_program(), command.get_args().collect::<Vec<_>>());
        Self { line, command: Mutex::new(command), object }
    }

    fn is_fresh(&self) -> Option<bool> {
        let stamp = self.object.with_extension("command");
        let started = fs::metadata(&stamp).ok()?.modified().ok()?;
        let rule = fs::read_to_string(self.object.with_extension("d")).ok()?;
        let inputs = rule.split_once(": ")?.1.replace("\\\n", " ").replace("\\ ", "\0");
        for input in inputs.split_whitespace() {
            if fs::metadata(input.replace('\0', " ")).ok()?.modified().ok()? >= started {
                return Some(false);
            }
        }
        Some(self.object.exists() && fs::read_to_string(stamp).ok()? == self.line)
    }

    fn run(&self) -> Result<()> {
        // The stamp is dated before the compiler reads, so an edit made meanwhile is not missed.
        let [stamp, pending] = ["command", "pending"].map(|e| self.object.with_extension(e));
        let _ = fs::remove_file(&stamp);
        fs::write(&pending, &self.line)?;
        let mut command = self.command.lock().expect("a job runs once");
        let output = command.output().with_context(|| format!("cannot run {}", self.line))?;
        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} failed:\n{log}", self.line);
        fs::write(self.object.with_extension("log"), log.as_bytes())?;
        for line in log.lines().filter(|line| line.contains("warning")) {
            println!("cargo::warning={line}");
        }
        Ok(fs::rename(pending, stamp)?)
    }
}

/// This process may run one job, and one more for each token of Cargo's jobserver.
pub fn run_stale(jobs: &[Job]) -> Result<()> {
    let stale: Vec<_> = jobs.iter().filter(|job| job.is_fresh() != Some(true)).collect();
    let queue = Mutex::new(stale.iter().copied());
    let next = || queue.lock().expect("no worker panics").next();
    let work = || std::iter::from_fn(next).try_for_each(Job::run);
    // SAFETY: the descriptors are those that Cargo left open for this script, and nothing has closed them.
    let Some(jobserver) = (unsafe { jobserver::Client::from_env() }) else { return work() };
    let (sender, tokens) = mpsc::channel();
    let helper = jobserver.into_helper_thread(move |token| drop(sender.send(token)))?;
    stale.iter().skip(1).for_each(|_| helper.request_token());
    thread::scope(|scope| {
        let start = move |token| scope.spawn(move || (work(), token).0);
        let others = scope.spawn(move || tokens.into_iter().flatten().map(start).collect::<Vec<_>>());
        let own = work();
        drop(helper);
        let others = others.join().expect("no worker panics");
        others.into_iter().try_for_each(|worker| worker.join().expect("no worker panics")).and(own)
    })
}

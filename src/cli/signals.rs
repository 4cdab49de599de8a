//! Turns the signals with which people, terminals and schedulers end a job into a request to stop.

use std::future::poll_fn;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::task::Poll;
use std::time::Duration;

use rollgraph_error::say;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// The signals that stop a run besides Ctrl-C and SIGTERM: a closed terminal, and what schedulers
/// send ahead of a time limit.
const OTHER_STOPS: [libc::c_int; 4] = [libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2, libc::SIGXCPU];
/// A wrapper such as `timeout` passes on a Ctrl-C that its child has also had. Within this time,
/// the two count as one.
const ECHO: Duration = Duration::from_millis(100);

static REQUESTED: AtomicBool = AtomicBool::new(false);

/// From now on, a signal sets `stop`, and a second Ctrl-C ends the process at once. No other signal
/// does: schedulers send them to a whole job, so they may arrive twice.
pub(crate) fn request_stop(stop: &Arc<AtomicBool>) {
    if let Err(error) = listen(Arc::clone(stop), announce) {
        say!("warning: a signal will end this run without a checkpoint: {error}");
    }
}

/// As [`request_stop`], for a command that has nothing to save, and so nothing to say. Where signals
/// cannot be handled, they end the process.
pub(crate) fn request_quiet_stop(stop: &Arc<AtomicBool>) {
    let _ = listen(Arc::clone(stop), || {});
}

/// Says once that a signal has come, if one has.
pub(crate) fn announce() {
    static SAID: Once = Once::new();
    if REQUESTED.load(Ordering::SeqCst) {
        SAID.call_once(|| {
            say!("stopping after this step, with a checkpoint; Ctrl-C stops at once")
        });
    }
}

fn listen(stop: Arc<AtomicBool>, announce: fn()) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let inside = runtime.enter();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let others = OTHER_STOPS.into_iter().filter(|number| has_default_action(*number));
    let kinds = others.map(SignalKind::from_raw).chain([SignalKind::terminate()]);
    let mut others = kinds.map(signal).collect::<io::Result<Vec<_>>>()?;
    // Once this is handled, a write beyond `ulimit -f` fails instead of ending the process.
    drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
    drop(inside);
    let watch = async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            () = any_of(&mut others) => {}
        }
        REQUESTED.store(true, Ordering::SeqCst);
        stop.store(true, Ordering::SeqCst);
        let echoes = async { while interrupt.recv().await.is_some() {} };
        let _ = tokio::time::timeout(ECHO, echoes).await;
        announce();
        interrupt.recv().await;
        crate::cli::ranks::exit(1)
    };
    std::thread::Builder::new()
        .name("signals".into())
        .spawn(move || runtime.block_on(watch))
        .map(drop)
}

async fn any_of(signals: &mut [Signal]) {
    poll_fn(|context| {
        let has_come = signals.iter_mut().any(|signal| signal.poll_recv(context).is_ready());
        if has_come { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// Whether a signal still has its default action. It has not if it is ignored, as SIGHUP is under
/// `nohup`, or if the program handles it.
#[allow(unsafe_code)]
fn has_default_action(number: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_DFL
    }
}

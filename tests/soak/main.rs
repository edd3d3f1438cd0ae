//! A seeded soak: mixed requests on RC, UC and UD with faults on, between two threads of this
//! process and between this process and a child.
//!
//! Each request must complete exactly once and in order, with the right bytes; each buffer must
//! return; and neither process may grow. The seed fixes the requests and the sabotage, not the timing.
//!
//! ```text
//! MLX5_DIRECT_SOAK_REQUESTS=10000000 MLX5_DIRECT_SOAK_SEED=7 \
//!     cargo test --release --test soak -- --nocapture
//! ```

mod footprint;
mod ledger;
mod party;
mod traffic;

use std::process::{self, Command};
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use mlx5_direct::{Device, Path, SetupLink, SetupListener};
use mlx5_softnic::{Faults, Link, PortConfig, SoftDevice, SoftDeviceBuilder};

use footprint::Checkpoint;
use party::{Party, Script, Tally};

const PATIENCE: Duration = Duration::from_secs(60);
const PARENT: &str = "MLX5_DIRECT_SOAK_PARENT";
const FABRIC: &str = "MLX5_DIRECT_SOAK_FABRIC";

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| {
        let number = text.trim().replace(['_', ','], "").parse();
        number.unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}"))
    })
}

struct Host {
    device: Device,
    nic: SoftDevice,
}

impl Host {
    fn new(builder: SoftDeviceBuilder, seed: u64) -> Self {
        let nic = builder.plug().unwrap();
        let device = Device::open(nic.name()).unwrap();
        nic.set_faults(
            Faults::new(seed)
                .delay(0.002)
                .loss(0.02)
                .failed_creation(0.1),
        );
        Self { device, nic }
    }

    fn close(self) {
        drop(self.device);
        assert_eq!(self.nic.take_violations(), []);
        assert_eq!(self.nic.live_objects().total(), 0);
        assert_eq!(self.nic.refused_destroys(), 0);
    }
}

#[test]
fn every_request_completes_once_and_nothing_grows() {
    // The other parties would wait for a failed one.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report(info);
        let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("{info}\n").as_bytes());
        process::exit(1);
    }));
    let seed = setting("MLX5_DIRECT_SOAK_SEED", 1);
    let requests = setting("MLX5_DIRECT_SOAK_REQUESTS", 100_000);
    let script = |session: u64, side: usize| Script {
        seed: seed.wrapping_mul(2).wrapping_add(session),
        side,
        requests: requests.div_ceil(2),
    };

    if let (Ok(parent), Some(fabric)) = (env::var(PARENT), env::var_os(FABRIC)) {
        let host = Host::new(SoftDevice::builder().fabric(fabric), seed);
        let link = SetupLink::connect(parent, PATIENCE).unwrap();
        let checkpoint = Checkpoint::new(1);
        let tally = Party::new(&host, Path::Verbs, link, script(0, 1)).run(&checkpoint);
        println!("child: {tally:?}");
        checkpoint.assert_no_growth("child");
        return host.close();
    }

    let (start, fabric) = (Instant::now(), tempfile::tempdir().unwrap());
    let listener = SetupListener::bind("127.0.0.1:0").unwrap();
    let near = SetupLink::connect(listener.address(), PATIENCE).unwrap();
    let far = listener.accept(PATIENCE).unwrap();
    let mut child = Command::new(env::current_exe().unwrap())
        .arg("--nocapture")
        .env(PARENT, listener.address().to_string())
        .env(FABRIC, fabric.path())
        .spawn()
        .unwrap();
    let to_child = listener.accept(PATIENCE).unwrap();

    let networked = Host::new(SoftDevice::builder().fabric(fabric.path()), seed);
    let shared = Host::new(
        SoftDevice::builder().port(PortConfig::new(Link::Roce)),
        seed,
    );
    let checkpoint = &Checkpoint::new(3);
    let parties = [
        (&networked, to_child, script(0, 0)),
        (&shared, near, script(1, 0)),
        (&shared, far, script(1, 1)),
    ];
    let tallies: [Tally; 3] = thread::scope(|scope| {
        let threads = parties.map(|(host, link, script)| {
            scope.spawn(move || Party::new(host, Path::Direct, link, script).run(checkpoint))
        });
        threads.map(|thread| thread.join().unwrap())
    });
    assert!(child.wait().unwrap().success());

    let total = tallies[0].by_both + tallies[1].by_both;
    tallies
        .iter()
        .for_each(|tally| println!("parent: {tally:?}"));
    println!("{total} requests in {:.1?}", start.elapsed());
    assert!(total >= requests);
    assert!(
        tallies.iter().all(Tally::met_faults),
        "too short to meet each fault"
    );
    checkpoint.assert_no_growth("parent");
    networked.close();
    shared.close();
}

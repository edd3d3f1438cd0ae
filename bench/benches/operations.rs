//! Every case of `scripts/compare` but those of UCX and the C API, and the sweeps. One iteration is a round.

use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};
use mlx5_direct_bench::Implementation::{Fallback, Raw, Safe, Verbs, VerbsWr};
use mlx5_direct_bench::{Case, Meter, ROUND, Running};

fn bench(criterion: &mut Criterion, group: &str, name: &str, case: &Case) {
    let mut group = criterion.benchmark_group(group);
    group.throughput(Throughput::Elements(ROUND as u64));
    group.sampling_mode(SamplingMode::Flat);
    // Made on first use, so that a filter spares the set-up of the other cases.
    let mut running: Option<Running> = None;
    group.bench_function(name, |bencher| {
        let running = running.get_or_insert_with(|| case.start().expect("the set-up failed"));
        bencher.iter_custom(|rounds| {
            let mut meter = Meter::default();
            for _ in 0..rounds {
                running.round(&mut meter).expect("the work was not done");
            }
            meter.take().into_iter().sum()
        });
    });
}

#[allow(unsafe_code)]
fn main() {
    // SAFETY: no thread has been started.
    unsafe { mlx5_direct_bench::lift_memory_limit() };
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .sample_size(30)
        .configure_from_args();
    for implementation in [Raw, Safe, Fallback, Verbs, VerbsWr] {
        for case in implementation.cases().expect("these need no other library") {
            bench(&mut criterion, &case.op, &implementation.to_string(), &case);
        }
    }
    for case in mlx5_direct_bench::sweeps() {
        let (group, name) = case.op.split_once('/').expect("a sweep names its step");
        bench(&mut criterion, group, name, &case);
    }
    criterion.final_summary();
}

//! Heat spreading on a ring of grid rows, one band to each rank, with a halo exchange at each step.
//!
//!     cargo build --example halo && mpirun -n 4 target/debug/examples/halo --soft
//!
//! Leave `--soft` out on hosts with a card. Rank 0 checks the result against a serial run.

use std::error::Error;
use std::time::Duration;

use mlx5_direct::Device;
use mlx5_direct::group::Group;
use mlx5_direct::message::Rank;

const COLUMNS: usize = 1024;
const ROWS_PER_RANK: usize = 4;
const STEPS: u64 = 20;
const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result<(), Box<dyn Error>> {
    if std::env::args().any(|argument| argument == "--soft") {
        mlx5_softnic::install()?;
    }
    simulate()
}

/// One rank's part of the job.
pub fn simulate() -> Result<(), Box<dyn Error>> {
    let mut group = Group::builder(&Device::open_first()?).from_launcher()?;
    let (me, size) = (group.rank().get(), group.size() as u32);
    let (up, down) = (
        Rank::new((me + size - 1) % size),
        Rank::new((me + 1) % size),
    );
    let mut band = initial(me as usize * ROWS_PER_RANK, ROWS_PER_RANK);
    let (mut above, mut below) = (vec![0.0; COLUMNS], vec![0.0; COLUMNS]);

    for step in 0..STEPS {
        // With two ranks `up` is `down`, so the receives must be in the order of the sends.
        let from_below = group.start_receive(down, below);
        let from_above = group.start_receive(up, above);
        let sends = [
            group.start_send(up, step, band[..COLUMNS].to_vec()),
            group.start_send(down, step, band[band.len() - COLUMNS..].to_vec()),
        ];
        (_, below) = group.wait(from_below, PATIENCE)?;
        (_, above) = group.wait(from_above, PATIENCE)?;
        for send in sends {
            group.wait(send, PATIENCE)?;
        }
        band = diffuse(&above, &band, &below);
    }

    if me == 0 {
        let mut grid = band;
        grid.resize(size as usize * ROWS_PER_RANK * COLUMNS, 0.0);
        for (rank, band) in (0..).zip(grid.chunks_mut(ROWS_PER_RANK * COLUMNS)).skip(1) {
            group.receive(Rank::new(rank), band, PATIENCE)?;
        }
        if grid != serial(size as usize * ROWS_PER_RANK) {
            return Err("the result differs from the serial run".into());
        }
        println!("{size} ranks agree with the serial run after {STEPS} steps");
    } else {
        group.send(Rank::new(0), STEPS, &band[..], PATIENCE)?;
    }
    Ok(group.barrier(PATIENCE)?)
}

fn initial(first_row: usize, rows: usize) -> Vec<f64> {
    let cells = first_row * COLUMNS..(first_row + rows) * COLUMNS;
    cells.map(|cell| (cell * cell % 101) as f64).collect()
}

/// Each cell becomes the mean of itself and its four neighbours.
fn diffuse(above: &[f64], band: &[f64], below: &[f64]) -> Vec<f64> {
    let grid = [above, band, below].concat();
    let mean = |cell: usize| {
        let row = cell - cell % COLUMNS;
        let (left, right) = (row + (cell - 1) % COLUMNS, row + (cell + 1) % COLUMNS);
        (grid[cell] + grid[left] + grid[right] + grid[cell - COLUMNS] + grid[cell + COLUMNS]) / 5.0
    };
    (COLUMNS..COLUMNS + band.len()).map(mean).collect()
}

fn serial(rows: usize) -> Vec<f64> {
    (0..STEPS).fold(initial(0, rows), |grid, _| {
        diffuse(&grid[grid.len() - COLUMNS..], &grid, &grid[..COLUMNS])
    })
}

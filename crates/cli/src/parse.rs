//! Values as people type them.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;
use std::{fmt, iter};

use anyhow::{Context, Result, anyhow, bail, ensure};
use mlx5_direct::{GidIndex, PortNumber};
use rustix::thread::CpuSet;

pub const DEFAULT_TCP_PORT: u16 = 18515;

/// Options that do not go together, which is exit status 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// One option's worth of numbers.
#[derive(Clone, Debug, PartialEq)]
pub struct List(pub Vec<usize>);

pub fn name(text: &str) -> Result<String> {
    ensure!(!text.trim().is_empty(), "the name is empty");
    Ok(text.trim().to_owned())
}

pub fn port(text: &str) -> Result<PortNumber> {
    let number = text.trim().parse().context(
        "this is the device's own port, such as 1 or 2; a TCP or UDP port goes after its address",
    )?;
    Ok(PortNumber::new(number))
}

pub fn gid_index(text: &str) -> Result<GidIndex> {
    let index = text.trim().parse();
    Ok(GidIndex::new(index.context("it must be from 0 to 255")?))
}

/// Bytes, with units that are powers of 1024.
pub fn size(text: &str) -> Result<usize> {
    let parsed = parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim());
    let bytes = parsed.map_err(|cause| anyhow!("{cause}; write a size as 64, 4k, 4KiB or 1M"))?;
    Ok(bytes.try_into()?)
}

/// Sizes between commas. `A..B` stands for A, B and the powers of two between them.
pub fn sizes(text: &str) -> Result<List> {
    if let Some(size) = with_thousands_separators(text.trim()) {
        return Ok(List(vec![size]));
    }
    let mut sizes: Vec<usize> = Vec::new();
    for range in ranges(text, size)? {
        sizes.extend(sweep(range));
    }
    sizes.sort_unstable();
    sizes.dedup();
    Ok(List(sizes))
}

pub fn sweep(range: RangeInclusive<usize>) -> Vec<usize> {
    let powers = iter::successors(Some(1), |power: &usize| power.checked_mul(2));
    let mut sizes = vec![*range.start()];
    sizes.extend(powers.filter(|power| range.contains(power)));
    sizes.push(*range.end());
    sizes.dedup();
    sizes
}

/// `4,000` and `65,536` are one size each, while `64,128` is two.
fn with_thousands_separators(text: &str) -> Option<usize> {
    let groups: Vec<&str> = text.split(',').skip(1).collect();
    let joined: usize = text.replace(',', "").parse().ok()?;
    let telling = joined.is_power_of_two() || groups.iter().any(|group| group.starts_with('0'));
    (telling && groups.iter().all(|group| group.len() == 3)).then_some(joined)
}

fn ranges(text: &str, number: fn(&str) -> Result<usize>) -> Result<Vec<RangeInclusive<usize>>> {
    let range = |item: &str| {
        let ends = item.split_once("..").or(item.split_once('-'));
        let (first, last) = ends.unwrap_or((item, item));
        ensure!(
            !first.trim().is_empty(),
            "a number is missing or negative in {text:?}"
        );
        let (first, last) = (number(first)?, number(last.trim_start_matches('='))?);
        ensure!(first <= last, "the range {} runs backwards", item.trim());
        Ok(first..=last)
    };
    text.split(',').map(range).collect()
}

/// A number of things, with units that are powers of 1000.
pub fn count(text: &str) -> Result<u64> {
    let parsed = parse_size::Config::new()
        .with_byte_suffix(parse_size::ByteSuffix::Deny)
        .parse_size(text.trim().replace(',', ""));
    parsed.map_err(|cause| anyhow!("{cause}; write a count as 5000, 5,000, 5k or 5e3"))
}

/// CPU numbers as `taskset` takes them.
pub fn cores(text: &str) -> Result<List> {
    let core = |text: &str| {
        let core: usize = text.trim().parse().context("write cores as 2,4-7")?;
        ensure!(core < CpuSet::MAX_CPU, "there is no core {core}");
        Ok(core)
    };
    Ok(List(ranges(text, core)?.into_iter().flatten().collect()))
}

/// A time with its unit, or bare seconds.
pub fn timeout(text: &str) -> Result<Duration> {
    let timeout = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds)?,
        Err(_) => humantime::parse_duration(text.trim())?,
    };
    let allowed = Duration::from_millis(200)..=Duration::from_secs(86_400);
    ensure!(allowed.contains(&timeout), "it must be from 200ms to 24h");
    Ok(timeout)
}

/// `HOST:PORT` from that, from `HOST` or from an IPv6 address with or without brackets.
pub fn address(text: &str) -> Result<String> {
    let text = text.trim();
    if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
        return Ok(SocketAddr::new(address, DEFAULT_TCP_PORT).to_string());
    }
    match text.rsplit_once(':') {
        _ if text.starts_with(':') || text.bytes().all(|byte| byte.is_ascii_digit()) => {
            bail!("give HOST or HOST:PORT")
        }
        None => Ok(format!("{text}:{DEFAULT_TCP_PORT}")),
        Some((_, port)) if port.parse::<u16>().is_ok() => Ok(text.to_owned()),
        Some((_, port)) => bail!("{port:?} is not a TCP port"),
    }
}

/// As [`address`], and a port alone stands for every IPv4 address.
pub fn listen_address(text: &str) -> Result<String> {
    let port = text.trim().strip_prefix(':').unwrap_or(text.trim());
    match port.bytes().all(|byte| byte.is_ascii_digit()) {
        true => address(&format!("0.0.0.0:{port}")),
        false => address(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_has_many_spellings() {
        for text in [
            "4096", "4k", "4K", "4KiB", "4kb", " 4 KiB ", "4,096", "4_096", "4096B",
        ] {
            assert_eq!(sizes(text).unwrap().0, [4096], "{text:?}");
        }
        assert_eq!(sizes("1.5M").unwrap().0, [3 << 19]);
        assert_eq!(sizes("65,536").unwrap().0, [65_536]);
    }

    #[test]
    fn sizes_come_as_lists_and_ranges() {
        assert_eq!(sizes("64,128,256").unwrap().0, [64, 128, 256]);
        assert_eq!(sizes("1k, 8, 8").unwrap().0, [8, 1024]);
        assert_eq!(sizes("100..1k").unwrap().0, [100, 128, 256, 512, 1024]);
        assert_eq!(sizes("0-2").unwrap().0, [0, 1, 2]);
        for text in [
            "",
            "-1",
            "8,",
            "1k..8",
            "big",
            "8..",
            "99999999999999999999",
        ] {
            assert!(sizes(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn counts_are_decimal() {
        for text in ["5000", "5,000", "5_000", "5k", "5e3", " 5K"] {
            assert_eq!(count(text).unwrap(), 5000, "{text:?}");
        }
    }

    #[test]
    fn addresses_get_their_missing_half() {
        assert_eq!(address(" node7 ").unwrap(), "node7:18515");
        assert_eq!(address("::1").unwrap(), "[::1]:18515");
        assert_eq!(address("[::1]:9").unwrap(), "[::1]:9");
        assert_eq!(listen_address(":9").unwrap(), "0.0.0.0:9");
        assert_eq!(listen_address("9").unwrap(), "0.0.0.0:9");
        for text in ["", "9", ":9", "node7:99999", "node7:"] {
            assert!(address(text).is_err(), "{text:?}");
        }
    }
}

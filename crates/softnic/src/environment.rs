//! The `MLX5_SOFTNIC_*` variables. Nothing else reads them.

use std::{env, path::PathBuf};

use crate::{Error, Faults, Link, PortConfig, config::DeviceConfig, lease};

/// What `mlx5_0` looks like.
pub fn device() -> Result<DeviceConfig, Error> {
    let link = variable("MLX5_SOFTNIC_LINK", "ib or roce", |value| match value {
        "ib" | "infiniband" => Some(Link::InfiniBand),
        "roce" | "ethernet" | "eth" => Some(Link::Roce),
        _ => None,
    })?;
    let fabric = match path_variable("MLX5_SOFTNIC_FABRIC") {
        Some(path) => path,
        None => lease::user_directory()?.join("fabric"),
    };
    Ok(DeviceConfig {
        ports: vec![PortConfig::new(link.unwrap_or(Link::InfiniBand))],
        stepped: switch("MLX5_SOFTNIC_STEPPED")?.unwrap_or(false),
        fabric: Some(fabric),
        faults: faults()?,
        prints_reports: true,
        requires_net_raw: switch("MLX5_SOFTNIC_REQUIRE_NET_RAW")?.unwrap_or(false),
        replay: path_variable("MLX5_SOFTNIC_REPLAY"),
        ..DeviceConfig::default()
    })
}

pub fn device_count() -> Result<u32, Error> {
    let parse = |value: &str| value.parse().ok().filter(|count| (1..=16).contains(count));
    Ok(variable("MLX5_SOFTNIC_DEVICES", "a number from 1 to 16", parse)?.unwrap_or(1))
}

pub fn counts_memlock() -> Result<bool, Error> {
    Ok(switch("MLX5_SOFTNIC_MEMLOCK")?.unwrap_or(true))
}

fn faults() -> Result<Faults, Error> {
    let expected = "a list such as seed=7,delay=0.1,loss=0.01,scrambled_writes=0.1,\
                    failed_creation=0.01,failed_creation_after=3,port_down_after=1000,\
                    killed_after=5000";
    variable("MLX5_SOFTNIC_FAULTS", expected, Faults::parse).map(Option::unwrap_or_default)
}

fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
}

/// Reads a variable, ignoring case and surrounding space. An empty one counts as unset.
fn variable<T>(
    name: &'static str,
    expected: &'static str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>, Error> {
    let value = env::var_os(name)
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    match value.trim().to_lowercase().as_str() {
        "" => Ok(None),
        word => parse(word).map(Some).ok_or(Error::Variable {
            name,
            value,
            expected,
        }),
    }
}

fn switch(name: &'static str) -> Result<Option<bool>, Error> {
    variable(name, "on or off (or 1 or 0)", |value| match value {
        "1" | "on" | "yes" | "true" => Some(true),
        "0" | "off" | "no" | "false" => Some(false),
        _ => None,
    })
}

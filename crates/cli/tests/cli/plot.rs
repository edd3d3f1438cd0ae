//! `--plot`.

use std::fs;

use crate::harness::Host;

/// The texts of the picture, and the number of points on each line of the given colour.
fn plotted(options: &str, colour: &str) -> (Vec<String>, Vec<usize>) {
    let host = Host::new();
    host.run(&format!(
        "perf write -n 20 --plot a&b<c>.SVG --json {options}"
    ))
    .json();
    let svg = fs::read_to_string(host.file("a&b<c>.SVG")).unwrap();
    assert!(!svg.contains("NaN") && !svg.contains("2147483"), "{svg}");
    let document = roxmltree::Document::parse(&svg).unwrap();
    let named = |name| {
        document
            .descendants()
            .filter(move |node| node.has_tag_name(name))
    };
    let texts = named("text").map(|text| text.text().unwrap().trim().to_owned());
    let lines = named("polyline").filter(|line| line.attribute("stroke") == Some(colour));
    let points = lines.map(|line| line.attribute("points").unwrap().split_whitespace().count());
    (texts.collect(), points.collect())
}

const DIRECT: &str = "#0072B2";
const VERBS: &str = "#D55E00";

fn has(texts: &[String], start: &str) -> bool {
    texts.iter().any(|text| text.starts_with(start))
}

#[test]
fn one_size_gives_the_latency_distribution() {
    let (texts, points) = plotted("--path both", VERBS);
    for start in [
        "RC write of 8 B",
        "Times on the soft NIC",
        "p50",
        "max",
        "direct: median",
        "verbs: median",
    ] {
        assert!(has(&texts, start), "{start} is not in {texts:?}");
    }
    assert!(points[0] > 100, "{points:?}");
}

#[test]
fn several_sizes_give_the_sweep() {
    let (texts, points) = plotted("--size 0,8,64,4k", DIRECT);
    for start in [
        "Latency by message size",
        "Bandwidth",
        "Message rate",
        "0 B",
        "4 KiB",
    ] {
        assert!(has(&texts, start), "{start} is not in {texts:?}");
    }
    // Each line is followed by its key. An empty message has no bandwidth.
    assert_eq!(points, [4, 2, 4, 2, 3, 2, 4, 2]);
}

#[test]
fn only_what_was_measured_is_drawn() {
    let (texts, _) = plotted("--size 8,9 --measure bandwidth", DIRECT);
    assert!(
        has(&texts, "Bandwidth") && !has(&texts, "Latency"),
        "{texts:?}"
    );
    let (texts, _) = plotted("--iters 1", DIRECT);
    assert!(has(&texts, "Latency by percentile"), "{texts:?}");
}

#[test]
fn a_failed_run_leaves_an_earlier_plot_alone() {
    let host = Host::new();
    fs::write(host.file("old.svg"), "earlier").unwrap();
    host.run("perf send --port 9 --plot old.svg")
        .fails(1, "no port 9");
    assert_eq!(fs::read_to_string(host.file("old.svg")).unwrap(), "earlier");
}

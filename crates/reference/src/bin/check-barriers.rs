//! Checks the order of barriers and device stores along every path of the engine's machine code.
//!
//! It reads `objdump --disassemble --reloc --no-show-raw-insn` on standard input, and takes the
//! architecture as its argument. The rules are those of `util/udma_barrier.h` and `post_send_db` in
//! rdma-core. No other store may come inside a sequence, but those to the stack and the one that
//! turns to the register's other half.
//!
//! | Sequence | aarch64 | x86-64 |
//! |---|---|---|
//! | receive | `dmb oshst`, record | |
//! | doorbell | `dmb oshst`, record, `dsb st`, word or blocks, `dsb st` | record, `sfence`, word or blocks, `sfence` |
//! | poll | load `op_own`, `dmb oshld`, then the rest of the CQE | |
//! | consumer index | `dmb osh`, record | |
//! | arm | consumer index, record, `dsb st`, word, `dsb st` | as a doorbell |

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::{env, io};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Sequence {
    Receive,
    Doorbell,
    BlueFlame,
    Poll,
    ConsumerIndex,
    Arm,
}

/// The one place where a flush is no part of a doorbell.
const DEVICE_MEMORY: &str = "DeviceMemory::write";

/// What each function must contain on aarch64, by the end of its name.
const EXPECTED: &[(&str, &[Sequence])] = {
    use Sequence::*;
    &[
        ("probe_send_word", &[Doorbell, BlueFlame]),
        ("probe_send_buffer", &[Doorbell, BlueFlame]),
        ("probe_send_two_blocks", &[Doorbell, BlueFlame]),
        ("SendQueue::ring_from", &[Doorbell, BlueFlame]),
        ("probe_send_prepared", &[BlueFlame]),
        ("probe_send_triggered", &[BlueFlame]),
        ("probe_receive", &[Receive]),
        ("probe_receive_shared", &[Receive]),
        ("probe_poll", &[Poll]),
        ("CqRing::arm", &[ConsumerIndex, Arm]),
    ]
};

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    None,
    ToDevice,
    FromDevice,
    Release,
    Flush,
    /// Of so many bytes.
    Store(u8),
    /// Through the register with this number.
    Load {
        base: u8,
        is_op_own: bool,
    },
    Call,
}

struct Instruction {
    address: u64,
    text: String,
    effect: Effect,
    /// The general register that it overwrites, on aarch64.
    overwrites: Option<u8>,
    jump: Option<u64>,
    falls_through: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Idle,
    BeforeRecord,
    /// Before the record too, after the exclusive or that turns to the register's other half.
    Turning,
    AfterRecord,
    BeforeIndex,
    AfterIndex,
    AfterArmRecord,
    /// Between the two flushes. Further blocks count from 64 again.
    Ringing {
        bytes: u8,
        arming: bool,
    },
    /// After a load of `op_own`, and with `early` after another from the same CQE.
    Peeked {
        base: u8,
        early: bool,
    },
}

fn advance(
    state: State,
    instruction: &Instruction,
    is_arm: bool,
    found: &mut BTreeSet<Sequence>,
) -> Result<State, &'static str> {
    use State::*;
    let mut finish = |sequence, next| {
        found.insert(sequence);
        Ok(next)
    };
    match (state, instruction.effect) {
        (Peeked { early: true, .. }, Effect::FromDevice) => {
            Err("the CQE is read before this barrier")
        }
        (Peeked { .. }, Effect::FromDevice) => finish(Sequence::Poll, Idle),
        (
            Peeked { base, .. },
            Effect::Load {
                base: other,
                is_op_own: false,
            },
        ) if base == other => Ok(Peeked { base, early: true }),
        (Peeked { base, .. }, _) if instruction.overwrites == Some(base) => Ok(Idle),
        (_, Effect::FromDevice) => Err("no load of op_own comes before this barrier"),

        (Ringing { bytes, arming }, Effect::Flush) => match (bytes, arming) {
            // The compiler cannot see that a loop over a WQE's blocks runs at least once.
            (0, _) => Ok(Idle),
            (8, true) => finish(Sequence::Arm, Idle),
            (8, false) => finish(Sequence::Doorbell, Idle),
            (64, false) => finish(Sequence::BlueFlame, Idle),
            _ => Err("the register gets neither one word nor whole blocks"),
        },
        (Ringing { bytes, arming }, Effect::Store(more @ 8..))
            if !is_arm || matches!((bytes, more), (0, 8) | (0 | 64, 64)) =>
        {
            let bytes = bytes + more - if bytes + more >= 128 { 64 } else { 0 };
            Ok(Ringing { bytes, arming })
        }
        (Ringing { .. }, Effect::None | Effect::Load { .. }) => Ok(state),
        (Ringing { .. }, _) => Err("this comes between the two flushes of a doorbell"),
        (AfterRecord | AfterArmRecord, Effect::Flush) => Ok(Ringing {
            bytes: 0,
            arming: state == AfterArmRecord,
        }),
        (_, Effect::Flush) => Err("no ordered store of a doorbell record comes before this flush"),

        (BeforeRecord, _) if instruction.text.starts_with("eor") => Ok(Turning),
        (Turning, Effect::Store(8)) => Ok(BeforeRecord),
        (BeforeRecord | Turning, Effect::Store(4)) => finish(Sequence::Receive, AfterRecord),
        (BeforeIndex, Effect::Store(4)) => finish(Sequence::ConsumerIndex, AfterIndex),
        (AfterIndex, Effect::Store(4)) => Ok(AfterArmRecord),
        (_, Effect::Store(4)) if !is_arm => Ok(AfterRecord),
        (_, Effect::Load { base, is_op_own }) if is_op_own => Ok(Peeked { base, early: false }),
        (_, Effect::None | Effect::Load { .. }) => Ok(state),
        (BeforeIndex, _) => Err("the consumer index does not follow its barrier"),
        (_, Effect::ToDevice) => Ok(BeforeRecord),
        (_, Effect::Release) => Ok(BeforeIndex),
        (_, Effect::Store(_) | Effect::Call) => Ok(Idle),
    }
}

/// Follows every branch, and tells which sequences there are.
fn check(code: &[Instruction], is_arm: bool) -> Result<BTreeSet<Sequence>, String> {
    let mut seen: Vec<BTreeSet<State>> = vec![BTreeSet::new(); code.len()];
    let mut found = BTreeSet::new();
    // What no branch leads to is reached through a jump table, or by unwinding.
    for start in 0..code.len() {
        let mut pending = Vec::from_iter(seen[start].is_empty().then_some((start, State::Idle)));
        while let Some((index, state)) = pending.pop() {
            if index == code.len() || !seen[index].insert(state) {
                continue;
            }
            let here = &code[index];
            let next = advance(state, here, is_arm, &mut found)
                .map_err(|rule| format!("at {:#x}, `{}`: {rule}", here.address, here.text))?;
            let position = |target| code.iter().position(|there| there.address == target);
            let targets = here.jump.and_then(position).into_iter();
            let targets = targets.chain(here.falls_through.then_some(index + 1));
            pending.extend(targets.map(|target| (target, next)));
        }
    }
    Ok(found)
}

fn decode(address: u64, text: &str, is_arm: bool) -> Instruction {
    let (name, operands) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let operands = operands.trim();
    let (is_jump, falls_through) = match name {
        "b" | "br" | "jmp" => (true, false),
        "ret" | "brk" | "ud2" => (false, false),
        "cbz" | "cbnz" | "tbz" | "tbnz" => (true, true),
        _ => (name.starts_with("b.") || name.starts_with('j'), true),
    };
    let target = operands.split(" <").next().unwrap_or_default();
    let target = u64::from_str_radix(target.rsplit(' ').next().unwrap_or_default(), 16);
    let jump = target.ok().filter(|_| is_jump);
    let leaves = matches!(name, "bl" | "blr" | "call" | "ret") || is_jump && jump.is_none();
    let effect = match is_arm {
        _ if leaves => Effect::Call,
        true => arm_effect(name, operands),
        false => x86_effect(name, operands),
    };
    let only_reads = is_jump || name.starts_with("st") || matches!(name, "cmp" | "cmn" | "tst");
    Instruction {
        address,
        text: text.replace('\t', " "),
        effect,
        overwrites: arm_register(operands).filter(|_| !only_reads),
        jump,
        falls_through,
    }
}

/// The number of the general register that `text` begins with.
fn arm_register(text: &str) -> Option<u8> {
    let register = text.split([',', ']']).next()?;
    register.strip_prefix(['x', 'w'])?.parse().ok()
}

fn arm_effect(name: &str, operands: &str) -> Effect {
    const FRAME_POINTER: u8 = 29;
    let base = operands
        .rsplit_once('[')
        .and_then(|(_, address)| arm_register(address));
    match (name, operands, base.filter(|&base| base != FRAME_POINTER)) {
        ("dmb", "oshst", _) => Effect::ToDevice,
        ("dmb", "oshld", _) => Effect::FromDevice,
        ("dmb", "osh", _) => Effect::Release,
        ("dsb", "st", _) => Effect::Flush,
        ("st1", _, Some(_)) if operands.starts_with("{v0.2d-v3.2d}") => Effect::Store(64),
        ("str" | "stur", _, Some(_)) if operands.starts_with('w') => Effect::Store(4),
        ("str" | "stur", _, Some(_)) if operands.starts_with(['x', 'd']) => Effect::Store(8),
        (_, _, Some(_)) if name.starts_with("st") => Effect::Store(1),
        (_, _, Some(base)) if name.starts_with("ld") => Effect::Load {
            base,
            is_op_own: name == "ldrb" && operands.ends_with("#63]"),
        },
        _ => Effect::None,
    }
}

fn x86_effect(name: &str, operands: &str) -> Effect {
    let (source, destination) = operands.split_once(',').unwrap_or_default();
    let stores = name.starts_with("mov") && !source.contains('(') && destination.contains('(');
    match name {
        "sfence" => Effect::Flush,
        _ if !stores || destination.contains("(%rsp") => Effect::None,
        "movaps" | "movups" | "movapd" | "movupd" | "movdqa" | "movdqu" => Effect::Store(16),
        "movl" => Effect::Store(4),
        "mov" if source.starts_with("%e") || source.ends_with('d') => Effect::Store(4),
        "movq" | "movlps" => Effect::Store(8),
        "mov" if source.starts_with("%r") && !source.ends_with(['w', 'b']) => Effect::Store(8),
        _ => Effect::Store(1),
    }
}

fn read_functions(is_arm: bool) -> io::Result<Vec<(String, Vec<Instruction>)>> {
    let mut functions: Vec<(String, Vec<Instruction>)> = Vec::new();
    for line in io::stdin().lines() {
        let line = line?;
        if let Some((_, name)) = line.strip_suffix(">:").and_then(|it| it.split_once('<')) {
            functions.push((name.to_owned(), Vec::new()));
        } else if let Some((address, text)) = line.trim().split_once(':')
            && let Ok(address) = u64::from_str_radix(address, 16)
            && let Some((_, code)) = functions.last_mut()
        {
            match (text.trim(), code.last_mut()) {
                // A jump that the linker has yet to aim goes to another function.
                (text, Some(last)) if text.starts_with("R_") => {
                    if last.jump.take().is_some() {
                        last.effect = Effect::Call;
                    }
                }
                (text, _) => code.push(decode(address, text, is_arm)),
            }
        }
    }
    Ok(functions)
}

fn main() -> io::Result<ExitCode> {
    let architecture = env::args().nth(1).unwrap_or_default();
    let is_arm = match architecture.as_str() {
        "aarch64" => true,
        "x86_64" => false,
        _ => return Err(io::Error::other("name aarch64 or x86_64")),
    };
    let (mut faults, mut found) = (Vec::new(), BTreeMap::<String, BTreeSet<Sequence>>::new());
    let mut flushes_device_memory = false;
    for (name, code) in read_functions(is_arm)? {
        if name.ends_with(DEVICE_MEMORY) {
            flushes_device_memory |= code.iter().any(|it| it.effect == Effect::Flush);
            continue;
        }
        match check(&code, is_arm) {
            Ok(sequences) => found.entry(name).or_default().extend(sequences),
            Err(fault) => faults.push(format!("{name} {fault}")),
        }
    }
    if !flushes_device_memory {
        faults.push(format!("{DEVICE_MEMORY} does not flush its stores"));
    }
    for &(name, sequences) in EXPECTED {
        let function = found.iter().find(|(full, _)| full.ends_with(name));
        for &sequence in sequences {
            let sequence = match sequence {
                Sequence::Doorbell | Sequence::BlueFlame => sequence,
                _ if is_arm => sequence,
                Sequence::Arm => Sequence::Doorbell,
                _ => continue,
            };
            if !function.is_some_and(|(_, has)| has.contains(&sequence)) {
                faults.push(format!("{name} has no sound {sequence:?} sequence"));
            }
        }
    }
    for fault in &faults {
        eprintln!("{architecture}: {fault}");
    }
    let count = found.values().filter(|has| !has.is_empty()).count();
    println!(
        "{architecture}: {count} functions have their barriers in order; {} faults",
        faults.len()
    );
    Ok(ExitCode::from(u8::from(!faults.is_empty())))
}

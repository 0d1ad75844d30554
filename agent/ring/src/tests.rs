use super::*;
use rustix::fs::{self, MemfdFlags};

fn record(seq: u64) -> Record {
    Record {
        group: !seq,
        function: Function::named(b"Recv"),
        seq,
        bytes: seq * 3,
        peer: 7,
        group_rank: 2,
        group_size: 9,
        start_ns: seq * 5,
        end_ns: seq.is_multiple_of(2).then_some(seq * 7),
    }
}

fn ring() -> (Writer, Reader, Vec<Record>) {
    let writer = Writer::create().unwrap();
    let reader = Reader::open(&writer).unwrap();
    (writer, reader, Vec::new())
}

#[test]
fn the_layout_stays_as_plugins_in_running_jobs_write_it() {
    let words = [!4, 4, 12, 20, 28, 0x7_0000_0107, 0x2_0000_0009];
    assert_eq!(record(4).encode(), words);
    assert_eq!(
        (HELLO, WORDS, checksum(3, &words)),
        (&b"laggard-ring-1"[..], 65_544, 0xb808_b34c_942b_4f35)
    );
}

#[test]
fn a_slow_reader_gets_the_newest_records_and_counts_the_rest() {
    let (writer, mut reader, mut records) = ring();
    (0..CAPACITY + 100).for_each(|seq| writer.push(&record(seq)));
    assert_eq!(reader.drain(&mut records), 100);
    assert_eq!(records, Vec::from_iter((100..CAPACITY + 100).map(record)));
}

#[test]
fn a_record_that_is_begun_and_never_finished_delays_the_rest_by_one_drain() {
    let (writer, mut reader, mut records) = ring();
    writer.memory.words()[0].fetch_add(1, Relaxed);
    writer.push(&record(1));
    assert_eq!((reader.drain(&mut records), records.len()), (0, 0));
    assert_eq!((reader.drain(&mut records), records), (1, vec![record(1)]));
}

#[test]
fn under_racing_writers_each_record_is_whole_or_counted() {
    let (writer, mut reader, mut records) = ring();
    let mut lost = 0;
    std::thread::scope(|scope| {
        let write = || (0..50_000).for_each(|seq| writer.push(&record(seq)));
        let threads = [(); 4].map(|()| scope.spawn(write));
        while !threads.iter().all(|thread| thread.is_finished()) {
            lost += reader.drain(&mut records);
        }
    });
    lost += reader.drain(&mut records) + reader.drain(&mut records);
    assert_eq!(records.len() as u64 + lost, 200_000);
    assert!(records.iter().all(|seen| *seen == record(seen.seq)));
}

#[test]
fn scribbling_on_the_ring_forges_no_record_and_bounds_the_readers_work() {
    let (writer, mut reader, mut records) = ring();
    let mut state = 1;
    let mut random = || {
        state = checksum(state, &[0x5eed, 1, 2]) ^ state >> 7;
        state >> 3
    };
    let mut read = 0;
    for _ in 0..300 {
        let words = writer.memory.words();
        (0..random() % 200).for_each(|seq| writer.push(&record(seq)));
        for _ in 0..random() % 2000 {
            words[1 + random() as usize % (WORDS - 1)].fetch_xor(1 << (random() % 64), Relaxed);
        }
        let heads = [0, u64::MAX - random() % 100, random(), random() % (3 * CAPACITY)];
        if let Some(&head) = heads.get(random() as usize % 16) {
            words[0].store(head, Relaxed);
        }
        reader.drain(&mut records);
        assert!(records.len() as u64 <= CAPACITY);
        read += records.len();
        assert!(records.drain(..).all(|seen| seen == record(seen.seq)));
    }
    assert!(read > 1000, "only {read} records survived");
}

#[test]
fn a_file_that_could_fault_its_reader_is_refused() {
    let memory = |bytes: usize, seals| {
        let file = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, bytes as u64).unwrap();
        fs::fcntl_add_seals(&file, seals).unwrap();
        file
    };
    let pipe = std::io::pipe().unwrap().0.into();
    for file in [memory(WORDS * 8, fs::SealFlags::GROW), memory(8, fs::SealFlags::SHRINK), pipe] {
        assert!(matches!(Reader::open(file), Err(RingError::NotARing)));
    }
    assert!(Reader::open(memory(WORDS * 8, fs::SealFlags::SHRINK)).is_ok());
}

use crate::support::*;
use crate::traces::nccl;
use std::io::{Cursor, Write};

fn tar(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in members {
        // Unlike `set_path`, this takes a name that leads out of the archive.
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, *content).unwrap();
    }
    archive.into_inner().unwrap()
}

fn zip(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in members {
        archive.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(content).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn an_archive_reads_as_the_folder_that_it_holds() {
    let rows = job(5, None);
    let (plain, packed) = (nccl(&rows, 0).into_bytes(), gzip(nccl(&rows, 1)));
    let log = crate::smi::LOG.as_bytes();
    let files = [("run/0.json", &*plain), ("run/1.json.gz", &packed), ("run/n7.csv", log)];
    let folder = files.iter().fold(Folder::new(), |folder, (name, bytes)| folder.with(name, bytes));
    let clutter: [(_, &[u8]); 2] = [("__MACOSX/run/._0.json", b"\0\x05"), ("run/notes", b"ok")];
    let members = [&files[..], &clutter].concat();
    for archive in [tar(&members), gzip(tar(&members)), zip(&members)] {
        assert_eq!(content(&Folder::of(archive).load()), content(&folder.load()));
    }
    assert_eq!(calls(&Folder::of(tar(&[("home/.cache/0.json", &plain)])).load()).len(), 5);
}

#[test]
fn a_members_name_is_shown_in_its_error_and_never_used_as_a_path() {
    let folder = Folder::new().with("in/a.tar", tar(&[("../../out", br#"{"traceEvents": ["#)]));
    assert!(folder.fault().starts_with("in/a.tar/out, line 1: the trace is cut short"));
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn an_archive_that_is_damaged_nested_or_made_to_fill_the_disk_is_refused() {
    let trace = nccl(&job(5, None), 0).into_bytes();
    let (members, zeros) = ([("0.json", &*trace)], vec![0; 65 << 20]);
    let bomb = [("0.json", &*trace), ("zeros", &zeros)];
    for (archive, cause) in [
        (zip(&members)[..200].to_vec(), "cannot unpack it"),
        (tar(&[("a.tgz", &gzip(tar(&members)))]), "an archive within an archive"),
        (zip(&bomb), "over 250 times its size"),
    ] {
        let fault = Folder::of(archive).fault();
        assert!(fault.contains(cause), "{fault}");
    }
}

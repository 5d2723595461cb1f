//! What the process's control group says of memory, in either version of the interface.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

pub struct Cgroup {
    /// The process's own group, then those above it. A container sees only its own, at the root.
    folders: Vec<PathBuf>,
}

impl Cgroup {
    pub fn own() -> Self {
        Self::at(Path::new("/sys/fs/cgroup"), &read_to_string("/proc/self/cgroup").unwrap_or_default())
    }

    fn at(root: &Path, memberships: &str) -> Self {
        let path_of = |wanted: &str| {
            let fields = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            fields.filter(|(controllers, _)| controllers.split(',').any(|it| it == wanted)).map(|(_, path)| path).next()
        };
        let (root, path) =
            path_of("memory").map_or((root.into(), path_of("")), |path| (root.join("memory"), Some(path)));
        let own = Path::new(path.unwrap_or_default().trim_start_matches('/'));
        Self { folders: own.ancestors().map(|part| root.join(part)).filter(|folder| folder.is_dir()).collect() }
    }

    /// The bytes that are still free under the tightest limit. The page cache counts against a limit, but is reclaimed
    /// when needed.
    pub fn room(&self) -> Option<u64> {
        let room = |folder: &PathBuf| {
            let limits = ["memory.max", "memory.high", "memory.limit_in_bytes"].into_iter();
            let limit =
                limits.filter_map(|file| read_to_string(folder.join(file)).ok()?.trim().parse::<u64>().ok()).min()?;
            let held =
                ["anon", "shmem", "total_rss"].into_iter().filter_map(|key| field(&folder.join("memory.stat"), key));
            Some(limit.saturating_sub(held.sum()))
        };
        self.folders.iter().filter_map(room).min()
    }

    /// How many processes the kernel has killed for lack of memory: in the group, or else on the machine.
    pub fn oom_kills(&self) -> Option<u64> {
        let files =
            self.folders.iter().flat_map(|folder| ["memory.events", "memory.oom_control"].map(|it| folder.join(it)));
        files.chain(["/proc/vmstat".into()]).find_map(|file| field(&file, "oom_kill"))
    }
}

fn field(file: &Path, key: &str) -> Option<u64> {
    read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(memberships: &str, files: &[(&str, &str)]) -> (Option<u64>, Option<u64>) {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let group = Cgroup::at(root.path(), memberships);
        (group.room(), group.oom_kills())
    }

    #[test]
    fn the_tightest_limit_above_a_service_counts() {
        let files = [
            ("a.slice/memory.max", "1000\n"),
            ("a.slice/memory.stat", "anon 300\nanon_thp 7\nfile 600\n"),
            ("a.slice/b.service/memory.max", "max\n"),
            ("a.slice/b.service/memory.events", "oom 9\noom_kill 2\n"),
        ];
        assert_eq!(group("0::/a.slice/b.service\n", &files), (Some(700), Some(2)));
    }

    #[test]
    fn a_container_of_the_first_version_finds_its_group_at_the_root() {
        let files = [
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.stat", "rss 1\ntotal_rss 100\n"),
            ("memory/memory.oom_control", "oom_kill_disable 0\noom_kill 1\n"),
        ];
        assert_eq!(group("4:cpu,cpuacct:/docker/1\n3:memory:/docker/1\n0::/\n", &files), (Some(400), Some(1)));
    }
}

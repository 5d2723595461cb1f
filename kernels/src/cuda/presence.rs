//! Whether there is an NVIDIA card, when the driver's library cannot say.

use std::path::Path;

const NVIDIA: &str = "0x10de";
/// The PCI class of graphics and compute cards. NVIDIA's network cards and switches have others.
const DISPLAY_CLASS: &str = "0x03";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    /// There is none, or `CUDA_VISIBLE_DEVICES` asks for none.
    Absent,
    /// The machine has one that is not meant for this process: a container was not given it, the host has no driver, or
    /// the build has no kernels.
    Withheld,
    /// The process has one, so whoever started it expects it to be used.
    Given,
}

impl Presence {
    /// `driver_saw_one` is whether the driver's own failure shows a card.
    pub(super) fn here(driver_saw_one: bool) -> Self {
        Self::under(Path::new("/"), std::env::var("CUDA_VISIBLE_DEVICES").ok().as_deref(), driver_saw_one)
    }

    fn under(root: &Path, visible: Option<&str>, driver_saw_one: bool) -> Self {
        let entries = |folder: &str| root.join(folder).read_dir().into_iter().flatten().flatten();
        let is_card = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
        let says = |device: &Path, file: &str, start: &str| {
            std::fs::read_to_string(device.join(file)).is_ok_and(|text| text.starts_with(start))
        };
        let mut on_bus = entries("sys/bus/pci/devices").map(|entry| entry.path());
        // Slurm gives `NoDevFiles` to a job that asked for no card.
        if matches!(visible, Some("" | "-1" | "NoDevFiles")) {
            Self::Absent
        } else if driver_saw_one || entries("dev").any(|entry| entry.file_name().to_str().is_some_and(is_card)) {
            Self::Given
        } else if on_bus.any(|device| says(&device, "vendor", NVIDIA) && says(&device, "class", DISPLAY_CLASS)) {
            Self::Withheld
        } else {
            Self::Absent
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_is_seen_on_the_bus_and_is_given_by_its_device_file() {
        let root = tempfile::tempdir().unwrap();
        let with = |file: &str, text: &str| {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
            Presence::under(root.path(), None, false)
        };
        assert_eq!(with("dev/nvidiactl", ""), Presence::Absent);
        assert_eq!(Presence::under(root.path(), None, true), Presence::Given);
        with("sys/bus/pci/devices/a/vendor", "0x10de\n");
        assert_eq!(with("sys/bus/pci/devices/a/class", "0x068000\n"), Presence::Absent);
        assert_eq!(with("sys/bus/pci/devices/a/class", "0x030200\n"), Presence::Withheld);
        assert_eq!(with("dev/nvidia3", ""), Presence::Given);
        let with_visible = ["", "-1", "7"].map(|visible| Presence::under(root.path(), Some(visible), false));
        assert_eq!(with_visible, [Presence::Absent, Presence::Absent, Presence::Given]);
    }
}

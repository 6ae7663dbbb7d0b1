//! What is shipped beside the code.

use std::{fs, path::Path};

use tempfile::TempDir;
use tokio::process::Command;

use crate::support::{Process, assert_says, binary, repository};

#[tokio::test]
async fn only_the_learner_needs_libtorch() {
    for (name, needs) in [("learner", true), ("actor", false), ("env-server", false)] {
        let libraries = Process::spawn(Command::new("ldd").arg(binary(name))).exits_with(0).await;
        assert_eq!(libraries.contains("libtorch"), needs, "{name}: {libraries}");
    }
}

fn write_headers(libtorch: &Path, minor: u32) {
    let headers = libtorch.join("include/torch/headeronly");
    fs::create_dir_all(&headers).unwrap();
    let header =
        format!("#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR {minor}\n#define TORCH_VERSION_PATCH 0\n");
    fs::write(headers.join("version.h"), header).unwrap();
}

/// A copy of the set-up, which links its own checkout to what it chose, on a machine that is made up.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        fs::create_dir(machine.root().join("scripts")).unwrap();
        for script in ["scripts/libtorch.sh", "scripts/libtorch-version.sh"] {
            fs::copy(repository().join(script), machine.root().join(script)).unwrap();
        }
        machine
    }

    fn root(&self) -> &Path {
        self.0.path()
    }

    fn install_pytorch(&self, minor: u32, cuda: &str) {
        let package = self.root().join("site/torch");
        write_headers(&package, minor);
        fs::create_dir_all(package.join("lib")).unwrap();
        fs::write(package.join("lib/libtorch_cuda.so"), "").unwrap();
        fs::write(package.join("__init__.py"), "").unwrap();
        fs::write(package.join("version.py"), format!("cuda: Optional[str] = '{cuda}'\n")).unwrap();
    }

    /// `gpus` is what nvidia-smi says. Python sees no packages but those above, and pip only says what it was asked.
    async fn set_up(&self, gpus: &str, variables: &str, code: i32) -> String {
        let script = format!(
            r#"nvidia-smi() {{ printf '{gpus}'; }}
            python3() {{
                if [ "$1" = -c ]; then PYTHONPATH=$PWD/site command python3 -S "$@"; return; fi
                echo "$@" >&2
                for word; do [[ $word != */libtorch ]] || mkdir -p "$word/torch"; done
            }}
            export -f nvidia-smi python3
            unset LIBTORCH LIBTORCH_KIND LIBTORCH_VERSION
            XDG_CACHE_HOME=$PWD/cache {variables} bash scripts/libtorch.sh"#
        );
        Process::spawn(Command::new("bash").args(["-c", &script]).current_dir(self.root())).exits_with(code).await
    }

    /// The folder that .libtorch then leads to.
    async fn chooses(&self, gpus: &str, variables: &str) -> String {
        self.set_up(gpus, variables, 0).await;
        fs::read_link(self.root().join(".libtorch")).unwrap().display().to_string()
    }
}

#[tokio::test]
async fn an_existing_libtorch_is_respected_and_a_wrong_one_is_named() {
    let machine = Machine::new();
    let own = machine.root().join("own");
    assert_says(&machine.set_up("", "LIBTORCH=own", 2).await, "holds no libtorch");
    write_headers(&own, 12);
    assert_says(&machine.set_up("", "LIBTORCH=own", 2).await, "is libtorch 2.12.0, and Troupe needs 2.13.0 or 2.11.0");
    for minor in [11, 13] {
        write_headers(&own, minor);
        assert_eq!(machine.set_up("", "LIBTORCH=own", 0).await.trim(), own.to_str().unwrap());
    }
    assert_says(&machine.set_up("", "LIBTORCH=own LIBTORCH_VERSION=2.11", 2).await, "asks for 2.11.0");
    assert_says(&machine.set_up("", "LIBTORCH_VERSION=2.12", 2).await, "should be 2.13 or 2.11");
}

#[tokio::test]
async fn the_driver_and_the_gpu_choose_the_build() {
    let machine = Machine::new();
    let said = machine.set_up("525.60.13, 8.0", "", 0).await;
    for words in ["/whl/cu126 torch==2.13.0+cu126", "untested"] {
        assert_says(&said, words);
    }
    let said = machine.set_up("580.65.06, 8.0", "", 0).await;
    assert!(said.contains("torch==2.13.0") && !said.contains("cu126") && !said.contains("untested"), "{said}");

    for (gpus, variables, build) in [
        ("", "", "2.13.0-cpu"),
        ("", "LIBTORCH_KIND=cuda12", "2.13.0-cuda12/torch"),
        (r"580.65.06, 6.1\n580.65.06, 7.5\n", "", "2.13.0-cuda/torch"),
        ("580.65.06, 12.0", "", "2.13.0-cuda/torch"),
        ("580.65.06, 7.0", "", "2.13.0-cuda12/torch"),
        ("575.57.08, 9.0", "", "2.13.0-cuda12/torch"),
        ("580.65.06, 7.5", "LIBTORCH_VERSION=2.11", "2.11.0-cuda/torch"),
        ("520.61.05, 8.0", "LIBTORCH_KIND=cpu", "2.13.0-cpu"),
    ] {
        assert_says(&machine.chooses(gpus, variables).await, build);
    }
    for (driver, capability) in [("520.61.05", "8.0"), ("570.86.10", "10.0"), ("580.65.06", "3.7")] {
        let said = machine.set_up(&format!("{driver}, {capability}"), "", 2).await;
        assert_says(&said, &format!("driver {driver} on compute capability {capability}"));
    }
}

#[tokio::test]
async fn an_installed_pytorch_is_used_if_it_is_pinned_and_runs_on_the_gpu() {
    let (machine, t4) = (Machine::new(), "580.82.07, 7.5");
    for (minor, cuda, gpus, variables, build) in [
        (11, "12.8", t4, "", "site/torch"),
        (13, "13.0", t4, "", "site/torch"),
        (11, "12.8", t4, "LIBTORCH_VERSION=2.13", "2.13.0-cuda/torch"),
        (11, "12.8", t4, "LIBTORCH_KIND=cuda", "2.13.0-cuda/torch"),
        (11, "12.8", "", "", "2.13.0-cpu"),
        (11, "12.8", "580.82.07, 6.0", "", "2.13.0-cuda12/torch"),
        (11, "13.0", "550.54.15, 7.5", "", "2.13.0-cuda12/torch"),
        (12, "13.0", t4, "", "2.13.0-cuda/torch"),
    ] {
        machine.install_pytorch(minor, cuda);
        assert_says(&machine.chooses(gpus, variables).await, build);
    }
}

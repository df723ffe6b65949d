// What a node does today: kubelet's serial fsGroup walk, then the container runtimes' relabel library.
// Usage: today DIR GID LABEL, with "-" to leave a step out.
package main

import (
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strconv"

	"github.com/opencontainers/selinux/go-selinux"
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// As kubelet does: full paths, unsorted names, children first, and a write whether it is needed or not.
func applyGroup(path string, gid int) {
	info, err := os.Lstat(path)
	must(err)
	mode := info.Mode() | 0o660
	if info.IsDir() {
		mode |= 0o110 | fs.ModeSetgid
		directory, err := os.Open(path)
		must(err)
		names, err := directory.Readdirnames(0)
		must(err)
		must(directory.Close())
		for _, name := range names {
			applyGroup(filepath.Join(path, name), gid)
		}
	}
	must(os.Lchown(path, -1, gid))
	if info.Mode().Type() != fs.ModeSymlink {
		must(os.Chmod(path, mode))
	}
}

func main() {
	root, group, label := os.Args[1], os.Args[2], os.Args[3]
	if group != "-" {
		gid, err := strconv.Atoi(group)
		must(err)
		applyGroup(root, gid)
	}
	if label != "-" {
		must(selinux.Chcon(root, label, true))
	}
}

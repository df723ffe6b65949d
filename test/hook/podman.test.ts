// Runs the commands of docs/hook.md as they stand, in a mount namespace whose system directories are scratch.
import { spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { cliPath } from "../support/cli.ts";
import { type Daemon, startDaemon } from "../support/daemon.ts";
import { mountTmpfs } from "../support/mounts.ts";
import { describeWith, mounts, program, useScratch } from "../support/needs.ts";
import { projectRoot } from "../support/run.ts";

const page = readFileSync(join(projectRoot, "docs/hook.md"), "utf8");
const [install, start] = [...page.matchAll(/```sh\n(.*?)\n```/gs)].map(([, commands]) => commands);

const sandbox = `
for top in usr etc var; do
  mkdir $0/$top $0/$top.work
  mount -t overlay -o lowerdir=/$top,upperdir=$0/$top,workdir=$0/$top.work overlay /$top
done
for top in /run /srv /dev/shm; do mount -t tmpfs tmpfs $top; done
exec "$@"`;

/** What suits a test machine, which may itself be a container. Nothing here concerns hooks. */
const machine = `
mkdir -p /etc/containers
printf '[storage]\ndriver="vfs"\ngraphroot="/srv/storage"\nrunroot="/run/storage"\n' > /etc/containers/storage.conf
cat > /etc/containers/containers.conf <<END
[containers]
netns = "none"
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
END`;

describeWith(
  [mounts, program("podman", "runc", "busybox", "unshare", "nsenter")],
  "the hook under podman",
  () => {
    const scratch = useScratch();
    let daemon: Daemon;

    function inside(script: string) {
      const args = ["-t", `${daemon.pid}`, "-m", "bash", "-ec", `sudo() { "$@"; }\n${script}`];
      return spawnSync("nsenter", args, { encoding: "utf8", timeout: 120_000 });
    }
    const startWith = (command: string) => inside(command.replace("IMAGE", "--rm localhost/writer"));

    beforeAll(async () => {
      const wrapper = ["unshare", "-m", "sh", "-ec", sandbox, mountTmpfs(scratch())];
      daemon = await startDaemon({ allowedPaths: ["/srv/volumes/*"] }, { wrapper });
      scratch().defer(() => daemon.stop());
      const setUp = inside(`${machine}
      mkdir -p /run/volready /usr/share/volready /srv/image/bin /srv/volumes/{db/private,logs}
      chown 1000 /srv/volumes/db/private; chmod 700 /srv/volumes/db/private
      ln -s ${daemon.socket} /run/volready/volready.sock
      cp -r ${projectRoot}/hooks.d /usr/share/volready/
      rm -f /usr/bin/volready
      printf '#!/bin/sh\nexec ${process.execPath} ${cliPath} "$@"\n' > /usr/bin/volready; chmod 755 /usr/bin/volready
      cp "$(command -v busybox)" /srv/image/bin/sh
      echo 'set -e; echo > /data/new; echo > /logs/new; echo written' > /srv/image/main
      tar -C /srv/image -c . | podman import -q --change 'CMD ["/bin/sh", "/main"]' - localhost/writer`);
      expect(setUp.status, setUp.stderr).toBe(0);
    });

    it("lets a container write to two volumes that it otherwise could not", () => {
      expect(startWith(start).stderr).toContain("Permission denied");
      expect(inside(install).status).toBe(0);
      expect(startWith(start)).toMatchObject({ status: 0, stdout: "written\n", stderr: "" });
      expect(inside("stat -c '%g %a' /srv/volumes/{db,logs,db/private}").stdout).toBe(
        "2000 2775\n2000 2775\n2000 700\n",
      );
    });

    it("stops a container whose annotations are all misspelt", () => {
      inside(install);
      const { status, stderr } = startWith(start.replaceAll("volready/", "volready."));
      expect(status).not.toBe(0);
      expect(stderr).toMatch(/did you mean volready\/\w+\?/);
    });
  },
);

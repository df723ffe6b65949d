// The life of the package on one node, in order: each test starts where the last one ended.
import { afterAll, beforeAll, describe, expect, it } from "vitest";
import manifest from "../../package.json" with { type: "json" };
import type { Guest } from "../guest/guest.ts";
import { bash, buildRelease } from "../packages/release.ts";
import { lastRelease, releasedPackage } from "../packages/released.ts";
import { describeWith } from "../support/needs.ts";
import { stress } from "../support/run.ts";
import { surveyOf } from "../survey/node.ts";
import { bootNode, call, driver, needs, podVolumes, socket, startDriver } from "./node.ts";

const fileLabel = (level: string) => `system_u:object_r:container_file_t:${level}`;

describeWith(needs, "a node with systemd and SELinux enforcing", () => {
  let guest: Guest;
  let deb: string;
  beforeAll(async () => {
    ({ guest, deb } = await bootNode());
  });
  afterAll(() => guest?.stop());

  const output = async (script: string) => (await guest.output(script)).trim();
  const unit = (property: string) => output(`systemctl show --value -p ${property} volready`);
  const disk = `${podVolumes}/disk`;

  async function post(route: string, body: object) {
    const curl = `curl -sS --unix-socket ${socket} -H content-type:application/json`;
    return JSON.parse(await output(`${curl} -d '${JSON.stringify(body)}' http://volready/v1/${route}`));
  }

  async function newVolume(name: string): Promise<string> {
    const path = `${disk}/${name}`;
    await output(`mkdir -p ${path}/sub; echo hello > ${path}/sub/file; chcon -R -t var_t ${path}`);
    return path;
  }

  const everything = (path: string) => output(`find ${path} -printf '%p %G %m %Z %C@\\n'`);

  describe("the unit", () => {
    it("is enabled and ready after the install, with no Node on the system", async () => {
      expect(await output("getenforce")).toBe("Enforcing");
      expect((await guest.run("PATH=/usr/sbin:/usr/bin command -v node")).status).toBe(1);
      expect(await unit("ActiveState"), await output("journalctl -u volready")).toBe("active");
      expect(await unit("UnitFileState")).toBe("enabled");
      expect(await output("systemctl is-enabled volready-guard; systemctl is-active volready-guard")).toBe(
        "enabled\nactive",
      );
      expect(await unit("Before")).toContain("kubelet.service");
      expect(await output(`stat -c %a ${socket}`)).toBe("600");
      await output(`curl -fsS --unix-socket ${socket} http://volready/healthz`);
    });

    it("bounds the kernel's caches of its walks, with a limit that never kills", async () => {
      const limits = `cd /sys/fs/cgroup${await unit("ControlGroup")}; cat memory.high memory.max`;
      expect(await output(limits)).toBe(`${512 * 2 ** 20}\nmax`);
    });

    it("sees a volume that was mounted after it started, and lets it be unmounted", async () => {
      await output(`
        mkfs.xfs -q /dev/vda; mkdir -p ${disk}; mount -o prjquota /dev/vda ${disk}; chcon -t var_t ${disk}
        mkdir -m 700 ${disk}/private; install -m 400 /dev/null ${disk}/private/key
        install -m 4755 /dev/null ${disk}/private/tool; chown -R 77 ${disk}/private; chmod 4755 ${disk}/private/tool`);
      expect(await post("prepare", { path: disk, group: 2000 })).toMatchObject({
        state: "done",
        changed: 4,
        warnings: [],
      });
      expect(await output(`cd ${disk}; stat -c '%g %a' . private private/key private/tool`)).toBe(
        "2000 2775\n2000 2770\n2000 660\n2000 4775",
      );
      await output(`umount ${disk}; mount -o prjquota /dev/vda ${disk}`);
      expect(await post("prepare", { path: disk, group: 2000 })).toMatchObject({ state: "skipped" });
    });

    it("scans a disk of each kind from inside its sandbox", async () => {
      const ext4 = `${podVolumes}/ext4`;
      await output(
        `mkfs.ext4 -q -b 4096 /dev/vdb; mkdir ${ext4}; mount /dev/vdb ${ext4}; chcon -t var_t ${ext4}`,
      );
      await post("prepare", { path: ext4, group: 2000 });
      for (const path of [disk, ext4]) {
        await output(`install -m 644 /dev/null ${path}/new`);
        const result = await post("prepare", { path, group: 2000, policy: "always" });
        expect([result.strategy, result.whyNotScanned]).toEqual(["scanned", undefined]);
        expect(await output(`stat -c '%g %a' ${path}/new`)).toBe("2000 664");
      }
      await output(`umount ${ext4}; wipefs -aq /dev/vdb`);
    });

    it("keeps a set-ID bit on a file that its group may write, which takes a lease", async () => {
      const path = await newVolume("leased");
      await output(`chown 77 ${path}/sub/file; chmod 4775 ${path}/sub/file`);
      expect(await post("prepare", { path, group: 2001 })).toMatchObject({ state: "done", warnings: [] });
      expect(await output(`stat -c '%g %a' ${path}/sub/file`)).toBe("2001 4775");
    });

    it("can use project quotas and the project files from inside its sandbox", async () => {
      const path = await newVolume("tracked");
      await output(`volready track ${path} --limit-bytes 1Mi`);
      expect(await output("cat /etc/projects")).toContain(path);
      expect((await guest.run(`head -c 2M /dev/zero > ${path}/big`)).stderr).toContain("No space left");
      const usage = JSON.parse(await output(`sync; volready usage ${path} --socket ${socket} --json`));
      expect(usage).toMatchObject({
        method: "quota",
        bytes: Number.parseInt(await output(`du -sB1 ${path}`), 10),
      });
      await output(`rm ${path}/big; volready untrack ${path}`);
      expect(await output("cat /etc/projects")).not.toContain(path);
    });
  });

  describe("labels", () => {
    async function canRead(level: string, path: string): Promise<boolean> {
      const read = await guest.run(
        `runcon system_u:system_r:container_t:${level} grep -q hello ${path}/sub/file`,
      );
      // grep's status 2 is a denial. Any other failure would be runcon's.
      expect([0, 2]).toContain(read.status);
      return read.status === 0;
    }

    it("let in a confined process that was denied before, and still none of other categories", async () => {
      const path = await newVolume("confined");
      expect(await canRead("s0:c1,c2", path)).toBe(false);
      await output(`volready prepare ${path} --socket ${socket} --label ${fileLabel("s0:c2,c1")}`);
      expect(await canRead("s0:c1,c2", path)).toBe(true);
      expect(await canRead("s0:c3,c4", path)).toBe(false);
      expect(await post("prepare", { path, label: fileLabel("s0:c1.c2") })).toMatchObject({
        state: "skipped",
      });

      await output(`volready prepare ${path} --shared --label ${fileLabel("s0:c1,c2")}`);
      expect(await canRead("s0:c3,c4", path)).toBe(true);
    });

    it("are refused before any write when malformed or unknown to the policy, even while permissive", async () => {
      const path = await newVolume("refused");
      const before = await everything(path);
      const unknown = "system_u:object_r:no_such_t:s0";
      for (const label of ["garbage", unknown, fileLabel("s0:c1024")]) {
        const { error } = await post("prepare", { path, group: 2002, label });
        expect(error, label).toMatchObject({ code: "invalid-request" });
      }
      const permissive = await guest.run(`
        setenforce 0; trap 'setenforce 1' EXIT
        volready prepare ${path} --group 2002 --label ${unknown}`);
      expect(permissive).toMatchObject({ status: 2, stderr: expect.stringContaining("no_such_t") });
      expect(await everything(path)).toBe(before);
    });

    it("are skipped on a context= mount that agrees, and refused on one that does not", async () => {
      const path = `${podVolumes}/context`;
      await output(`
        mkfs.ext4 -q /dev/vdb; mkdir ${path}
        mount -o 'context="${fileLabel("s0:c1,c2")}"' /dev/vdb ${path}`);
      const before = await everything(path);
      const { error } = await post("prepare", { path, group: 2003, label: fileLabel("s0:c3,c4") });
      expect(error.message).toContain(fileLabel("s0:c1,c2"));
      expect(await everything(path)).toBe(before);

      expect(await post("prepare", { path, group: 2003, label: fileLabel("s0:c2,c1") })).toMatchObject({
        state: "done",
        ownership: { action: "applied" },
        label: { action: "skipped", reason: "context-mount" },
      });
    });

    it("are judged by the survey: a staged disk can take one by mount, and a directory of it cannot", async () => {
      const sources = { whole: disk, part: `${disk}/confined`, context: `${podVolumes}/context` };
      const targets = "/run/node/pods/p/volumes/kubernetes.io~csi";
      const binds = Object.entries(sources).map(([name, source]) => `${source} ${targets}/${name}/mount`);
      const report =
        await output(`mkdir /run/node; mount -t tmpfs node /run/node; trap 'umount -R /run/node' EXIT
        ${[...binds, `${disk} /run/node/globalmount`].map((bind) => `mount --bind -m ${bind}`).join("; ")}
        volready ${surveyOf("/run/node").join(" ")} --seconds 60 --json`);
      const volumes = Object.fromEntries(JSON.parse(report).volumes.map((each) => [each.volume, each]));
      expect(volumes).toMatchObject({
        whole: { labelByMount: true },
        part: { labelByMount: false, whyNotByMount: expect.stringContaining("others may share") },
        context: { relabelSeconds: 0 },
      });
      expect(volumes.whole.relabelSeconds).toBeGreaterThan(0);
    });
  });

  describe("the daemon", () => {
    async function expectRestartAfter(signal: string) {
      const before = await unit("MainPID");
      await output(`
        kill -${signal} ${before}
        until [ "$(systemctl show --value -p MainPID volready)" != ${before} ] && systemctl -q is-active volready
        do sleep 1; done`);
      await output(`curl -fsS --unix-socket ${socket} http://volready/healthz`);
    }

    // The next test has a restart too.
    if (stress) it("comes back after SIGKILL", () => expectRestartAfter("KILL"));

    it("runs with the JIT where the policy allows it, feeds the watchdog, and is replaced when it hangs", async () => {
      const commandLine = async () => output(`tr '\\0' ' ' < /proc/${await unit("MainPID")}/cmdline`);
      expect(await commandLine()).toContain("--jitless");
      // A short watchdog, so that a hang is noticed soon. The signal is one that ends a stopped process.
      await output(`
        setsebool allow_execmem 1
        mkdir /run/systemd/system/volready.service.d
        printf '[Service]\\nWatchdogSec=10\\nWatchdogSignal=SIGKILL\\n' > /run/systemd/system/volready.service.d/test.conf
        systemctl daemon-reload; systemctl restart volready`);
      expect(await commandLine()).not.toContain("--jitless");

      const [pid, fed] = [await unit("MainPID"), await unit("WatchdogTimestampMonotonic")];
      await expect
        .poll(() => unit("WatchdogTimestampMonotonic"), { timeout: 60_000, interval: 1000 })
        .not.toBe(fed);
      expect(await unit("MainPID")).toBe(pid);
      await expectRestartAfter("STOP");
      await output("rm -r /run/systemd/system/volready.service.d; systemctl daemon-reload");
    });
  });

  describe("a proxy with idmap", () => {
    const sockets = "/var/lib/kubelet/plugins/proxied.csi.test";
    const dropIns = "/etc/systemd/system/volready.service.d";
    const doctor = async () => (await guest.run("volready doctor")).stdout;

    beforeAll(async () => {
      await startDriver(guest);
      const proxy = {
        listen: `${sockets}/volready.sock`,
        upstream: `${sockets}/csi.sock`,
        fsGroupPolicy: "File",
        policy: "on-root-mismatch",
        idmap: "group",
      };
      await output(
        `cp /etc/volready/config.yaml /root/; echo 'csi: [${JSON.stringify(proxy)}]' >> /etc/volready/config.yaml`,
      );
    });
    afterAll(() => output(`cp /root/config.yaml /etc/volready/; rm -rf ${dropIns}; systemctl daemon-reload`));

    /** Publishes a volume of group 2000 to a pod of group 3000 that writes to it. Gives the groups on disk. */
    async function groupsAfterStart(name: string): Promise<string> {
      const volumeId = await newVolume(name);
      const path = `${podVolumes}/${name}/mount`;
      await output(`cd ${volumeId}; chgrp -R 2000 .; chmod 2770 . sub; chmod 660 sub/file`);
      // This driver does not stage, so only a ReadWriteOncePod volume is mapped.
      const volumeCapability = { mount: { volumeMountGroup: "3000" }, accessMode: { mode: 6 } };
      await call(guest, `${sockets}/volready.sock`, "publish", {
        volumeId,
        targetPath: path,
        volumeCapability,
      });
      await output(`setpriv --reuid 1000 --regid 1000 --groups 3000 sh -c 'echo more >> ${path}/sub/file'`);
      await call(guest, `${sockets}/volready.sock`, "unpublish", { volumeId, path });
      expect(await output("cat /proc/[0-9]*/mountinfo 2> /dev/null || true")).not.toContain(path);
      return output(`find ${volumeId} -printf '%G\\n' | sort -u`);
    }

    it("walks under the strict unit, and says why at start and in doctor", async () => {
      await output(`
        systemctl restart volready
        until journalctl -o cat -u volready | grep -q 'idmap is set but cannot work'; do sleep 1; done`);
      expect(await doctor()).toMatch(/^warn +idmap .*publishes walk\n.*idmap\.conf/m);
      expect(await groupsAfterStart("walked")).toBe("3000");
    });

    it("maps the mount once the drop-in is installed", async () => {
      await output(`
        install -D -m 644 /usr/share/volready/idmap.conf ${dropIns}/idmap.conf
        systemctl daemon-reload; systemctl restart volready`);
      expect(await doctor()).toContain("the daemon can map mounts");
      expect(await groupsAfterStart("mapped")).toBe("2000");
    });
  });

  const plugin = `/var/lib/kubelet/plugins/${driver}`;
  const untilAttached = () => output(`until [ -L ${plugin}/csi.sock ]; do sleep 1; done`);

  describe("the guard", () => {
    it("hands a driver's socket back from inside its sandbox while the daemon is dead", async () => {
      await output(`
        echo 'csi: [{driver: ${driver}, fsGroupPolicy: File, policy: always}]' >> /etc/volready/config.yaml
        mkdir /run/systemd/system/volready.service.d
        printf '[Service]\\nRestart=no\\n' > /run/systemd/system/volready.service.d/test.conf
        systemctl daemon-reload; systemctl restart volready-guard volready`);
      await untilAttached();
      await output(`
        systemctl kill --signal KILL volready
        until [ ! -L ${plugin}/csi.sock ]; do sleep 1; done; [ -S ${plugin}/csi.sock ]
        rm -r /run/systemd/system/volready.service.d; systemctl daemon-reload; systemctl start volready`);
      await untilAttached();
    });
  });

  describe("the package", () => {
    // On a new machine this compiles the last release first.
    beforeAll(async () => {
      await bash(guest.share, `cp ${await releasedPackage(lastRelease, "deb")}/*.deb old.deb`);
    });

    /** Removes the package while it is attached to the driver. */
    async function expectCleanRemoval(command: string) {
      await untilAttached();
      await output(command);
      expect(await unit("ActiveState")).toBe("inactive");
      expect(await output(`find ${plugin} -mindepth 1 -printf '%P %y\\n'`)).toBe("csi.sock s");
      const stops = await output(
        "journalctl -o cat --output-fields UNIT JOB_TYPE=stop | grep ^volready | tail -n 4",
      );
      expect(stops.split("\n")).toEqual([
        "volready.service",
        "volready.service",
        "volready-guard.service",
        "volready-guard.service",
      ]);
    }

    it("stops the daemon cleanly and leaves no program or unit when purged", async () => {
      await output("systemctl stop volready");
      expect([await unit("Result"), await unit("ExecMainStatus")]).toEqual(["success", "0"]);
      await output("systemctl start volready; cp -a /etc/volready/config.yaml /root/");
      await expectCleanRemoval("dpkg --purge volready");
      expect(await output("find /etc /usr /run/volready* -name '*volready*' 2> /dev/null || true")).toBe("");
    });

    it("upgrades the last release while a pod runs, and restarts the daemon on the edited config", async () => {
      const install = (file: string) => output(`dpkg --force-unsafe-io --force-confold -i ${file}`);
      await output("rm -rf /var/lib/volready; install -D -m 644 /root/config.yaml /etc/volready/config.yaml");
      await install("/share/old.deb");
      await untilAttached();
      const volumeId = await newVolume("upgraded");
      const volumeCapability = { mount: { volumeMountGroup: "2000" }, accessMode: { mode: 1 } };
      const targetOf = (pod: string) => `${podVolumes}/${pod}/mount`;
      const publish = (pod: string) =>
        call(guest, `${plugin}/csi.sock`, "publish", {
          volumeId,
          targetPath: targetOf(pod),
          volumeCapability,
        });
      await publish("first");
      const writes = `while echo more >> ${targetOf("first")}/sub/file; do sleep 1; done`;
      await output(`systemd-run -q -u pod setpriv --reuid 1000 --regid 1000 --groups 2000 sh -c '${writes}'
        echo 'socketGroup: 77' >> /etc/volready/config.yaml`);

      await install(deb);
      await untilAttached();
      expect(await output(`stat -c '%g %a' ${socket}`)).toBe("77 660");
      expect(await output(`curl -fsS --unix-socket ${socket} http://volready/metrics`)).toContain(
        `version="${manifest.version}"`,
      );
      await output(`install -m 400 /dev/null ${volumeId}/new`);
      await publish("second");
      expect(await output(`stat -c %g ${volumeId}/new; systemctl is-active pod`)).toBe("2000\nactive");
      await output("systemctl stop pod");
      for (const pod of ["first", "second"]) {
        await call(guest, `${plugin}/csi.sock`, "unpublish", { volumeId, path: targetOf(pod) });
        expect(await output("cat /proc/1/mountinfo")).not.toContain(targetOf(pod));
      }
    });

    // Each install takes a minute under emulation. test/packages has the RPM's life without systemd.
    if (stress) {
      it("is started, restarted and stopped by the RPM's scripts too", async () => {
        await buildRelease("rpm", guest.share);
        await output(
          "dpkg --purge volready; install -D -m 644 /root/config.yaml /etc/volready/config.yaml; rpm --nodeps -i /share/*.rpm",
        );
        await untilAttached();
        const before = await unit("MainPID");
        await output("rpm --nodeps --reinstall /share/*.rpm");
        expect(["0", before]).not.toContain(await unit("MainPID"));
        await expectCleanRemoval("rpm -e volready");
      });
    }
  });
});

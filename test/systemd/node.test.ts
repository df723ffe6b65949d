// The life of the package on one node, in order: each test starts where the last one ended.
import { afterAll, beforeAll, describe, expect, it } from "vitest";
import type { Guest } from "../guest/guest.ts";
import { describeWith } from "../support/needs.ts";
import { bootNode, needs, podVolumes, socket } from "./node.ts";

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
      expect(await unit("Before")).toContain("kubelet.service");
      expect(await output(`stat -c %a ${socket}`)).toBe("600");
      await output(`curl -fsS --unix-socket ${socket} http://volready/healthz`);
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

    it("comes back after SIGKILL", () => expectRestartAfter("KILL"));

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

  describe("the package", () => {
    it("keeps an edited config across an upgrade, and restarts the daemon on it", async () => {
      await output(`echo 'socketGroup: 77' >> /etc/volready/config.yaml; dpkg --force-unsafe-io -i ${deb}`);
      expect(await output(`stat -c '%g %a' ${socket}`)).toBe("77 660");
    });

    it("stops the daemon cleanly and leaves no program or unit when purged", async () => {
      await output("systemctl stop volready");
      expect([await unit("Result"), await unit("ExecMainStatus")]).toEqual(["success", "0"]);
      await output("systemctl start volready; dpkg --purge volready");
      expect(await unit("ActiveState")).toBe("inactive");
      expect(await output("find /etc /usr /run/volready* -name '*volready*' 2> /dev/null || true")).toBe("");
    });
  });
});

// The .deb and the RPM under their package managers, in a scratch copy of the systemd guest's root.
// No systemd runs there: test/systemd shows what the scripts do to running units.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, it } from "vitest";
import manifest from "../../package.json" with { type: "json" };
import { systemdImage, whyNoGuest } from "../guest/images.ts";
import { quote } from "../guest/qemu.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { until } from "../support/run.ts";
import { documented } from "./documented.ts";
import { bash, buildRelease, canPack } from "./release.ts";
import { hasHistory, lastRelease, releasedPackage, releases } from "./released.ts";

const needs = [canPack, hasHistory, disk("ext4"), program("rpmbuild"), () => whyNoGuest("systemd")];
const volume = "/var/lib/kubelet/pods/p/volumes/kubernetes.io~csi/data";
const edit = "socketGroup: 77";

describeWith(needs, "a node's packages", () => {
  const scratch = useScratch();
  let system: string;
  let packages: string;

  beforeAll(async () => {
    [system, packages] = [scratch().dir(), scratch().dir()];
    await bash(
      packages,
      `mount -o loop,ro,noload ${await systemdImage()}/root.img ${system}
       mkdir old; cp ${await releasedPackage(lastRelease, "deb")}/*.deb ${await releasedPackage(lastRelease, "tarball")}/*.gz old/`,
    );
    for (const format of ["deb", "rpm"] as const) await buildRelease(format, packages);
  });

  async function newNode() {
    const home = scratch().dir();
    const root = join(home, "root");
    await bash(
      home,
      `mkdir changes root; mount -t tmpfs changes changes; mkdir changes/{upper,work}
       mount -t overlay -o lowerdir=${system},upperdir=changes/upper,workdir=changes/work node root
       mount -t proc proc root/proc; mount --bind -o ro ${packages} root/share
       mkdir -p root${volume}; mount -t tmpfs volume root${volume}; echo data > root${volume}/file`,
    );
    const inside = [root, "env", "-i", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", "bash", "-ec"];
    const run = async (script: string) =>
      (await bash("/", ["chroot", ...inside, script].map(quote).join(" "))).trim();

    /** What `script` prints while the installed daemon runs. */
    async function withDaemon(script: string): Promise<string> {
      const daemon = spawn("chroot", [...inside, "exec volready serve"]);
      const closed = once(daemon, "close");
      let log = "";
      daemon.stderr.on("data", (text) => {
        log += text;
      });
      try {
        await until("the daemon is ready", () => {
          if (daemon.exitCode !== null) throw new Error(log);
          return log.includes('"msg":"ready"');
        });
        return await run(script);
      } finally {
        daemon.kill();
        await closed;
      }
    }

    return {
      run,
      has: (path: string) => existsSync(join(root, path)),
      enabledUnits: () => run("find /etc/systemd -name 'volready*' -printf '%f\\n' | sort -u | xargs"),
      leftovers: () => run("find /etc /usr /run -name '*volready*' | sort | xargs"),
      async use() {
        await run(`echo '${edit}' >> /etc/volready/config.yaml`);
        await withDaemon(`volready track ${volume} --name kept`);
      },
      async expectStateKept(version: string) {
        expect(await run("volready --version")).toBe(version);
        const [mode, ...listing] = (
          await withDaemon("stat -c '%g %a' /run/volready/volready.sock; volready volumes --json")
        ).split("\n");
        expect(mode).toBe("77 660");
        expect(JSON.parse(listing.join("")).volumes).toMatchObject([{ name: "kept" }]);
      },
    };
  }
  type Node = Awaited<ReturnType<typeof newNode>>;
  const bothUnits = "volready-guard.service volready.service";

  describe("the .deb", () => {
    let node: Node;
    const install = (directory: string) => node.run(`dpkg --force-confold -i ${directory}/*.deb`);

    it("upgrades the last release, and keeps its config, state and units", async () => {
      node = await newNode();
      await install("/share/old");
      await node.use();
      await install("/share");
      await node.expectStateKept(manifest.version);
      expect(await node.enabledUnits()).toBe(bothUnits);
    });

    it("leaves a unit off that the administrator has disabled", async () => {
      await node.run("systemctl disable volready");
      await install("/share");
      expect((await node.enabledUnits()).split(" ")).not.toContain("volready.service");
      await node.run("systemctl enable volready");
    });

    it("is purged with nothing left but the records", async () => {
      await node.run("dpkg --purge volready");
      expect(await node.leftovers()).toBe("");
      expect(node.has("/var/lib/volready")).toBe(true);
    });
  });

  describe("the RPM", () => {
    let node: Node;
    // This system's own packages are not in rpm's database.
    const rpm = "rpm --nodeps";

    it("asks for glibc 2.28, and offers none of Node's libraries to other packages", async () => {
      node = await newNode();
      expect(await node.run("rpm -qp --requires /share/*.rpm")).toContain("glibc >= 2.28\n");
      expect(await node.run("rpm -qp --provides /share/*.rpm")).not.toContain(".so");
    });

    it("takes over from the last release's tarball, and keeps its config and state", async () => {
      await node.run(`
        cd /tmp; ln -s /share/old release
        ${documented("install", "tar -xf").replace(manifest.version, releases[lastRelease])}
        ${documented("install", "install -D -m 644 /usr/local")}
        systemctl enable volready-guard volready`);
      await node.use();
      await node.run(`
        systemctl disable volready volready-guard
        ${documented("install", "rm -rf /usr/local")}
        ${rpm} -i /share/*.rpm`);
      await node.expectStateKept(manifest.version);
      expect(await node.enabledUnits()).toBe(bothUnits);
    });

    it("keeps its config, state and units when it replaces itself", async () => {
      await node.run(`${rpm} --reinstall /share/*.rpm`);
      await node.expectStateKept(manifest.version);
      expect(await node.enabledUnits()).toBe(bothUnits);
    });

    it("is removed with nothing left but the edited config and the records", async () => {
      await node.run(`${rpm} -e volready`);
      expect(await node.leftovers()).toBe("/etc/volready");
      expect(await node.run("cat /etc/volready/config.yaml.rpmsave")).toContain(edit);
      expect(node.has("/var/lib/volready")).toBe(true);
    });
  });
});

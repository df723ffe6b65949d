// The image under runc, as the chart runs it: a read-only root, no new privileges, and the chart's capabilities.
import { randomUUID } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import manifest from "../../package.json" with { type: "json" };
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { snapshot } from "../support/oracle.ts";
import { surveyOf } from "../survey/node.ts";
import { render } from "./helm.ts";
import { bash, buildRelease, canPack } from "./release.ts";

describeWith([canPack, disk("ext4"), program("umoci", "skopeo", "runc")], "the image", () => {
  const scratch = useScratch();
  let archive: string;
  let home: string;
  let volumes: string;
  let chart: Awaited<ReturnType<typeof render>>;

  beforeAll(async () => {
    home = scratch().dir();
    volumes = mountDisk(scratch(), "ext4", { megabytes: 64 });
    chart = await render({ drivers: ["example.csi.test"], readDevices: false });
    archive = await buildRelease("image", home);
    await bash(
      home,
      `skopeo --insecure-policy copy -q oci-archive:${archive} oci:layout:test; umoci unpack --image layout:test bundle`,
    );
  });

  /** `binds` gives the source of each path in the container. */
  function runImage(args: string[], binds: Record<string, string>, capabilities: string[]): Promise<string> {
    const config = JSON.parse(readFileSync(join(home, "bundle/config.json"), "utf8"));
    const set = capabilities.map((name) => `CAP_${name}`);
    Object.assign(config.process, {
      terminal: false,
      rlimits: [],
      noNewPrivileges: true,
      args: [config.process.args[0], ...args],
      capabilities: { bounding: set, effective: set, permitted: set },
    });
    config.root = { path: join(home, "bundle/rootfs"), readonly: true };
    // A privileged container may open every device.
    if ("/host/dev" in binds) config.linux.resources = { devices: [{ allow: true, access: "rwm" }] };
    for (const [destination, source] of Object.entries(binds)) {
      config.mounts.push({ destination, source, type: "bind", options: ["rbind"] });
    }
    const bundle = scratch().dir();
    writeFileSync(join(bundle, "config.json"), JSON.stringify(config));
    return bash(bundle, `runc --root state run volready-test-${randomUUID()} < /dev/null`);
  }

  it("has the name that the chart asks for, one layer, and no shell", async () => {
    const index = JSON.parse(await bash(home, `tar -xOf ${archive} index.json`));
    expect(index.manifests).toMatchObject([
      { annotations: { "org.opencontainers.image.ref.name": chart.daemon.image } },
    ]);
    const image = JSON.parse(await bash(home, `skopeo inspect --config oci-archive:${archive}`));
    expect(image).toMatchObject({ os: "linux", rootfs: { diff_ids: [expect.any(String)] } });
    expect(await bash(home, "ls bundle/rootfs/usr/bin")).toBe("volready\n");
    expect(await runImage(["--version"], {}, [])).toBe(`${manifest.version}\n`);
  });

  async function prepareWith(capabilities: string[]): Promise<string> {
    const tree = scratch().dir(volumes);
    await bash(
      tree,
      "mkdir -m 700 private; cd private; touch key tool; chown -R 77:77 .; chmod 400 key; chmod 4775 tool",
    );
    const binds = { "/mnt/data": tree, "/var/lib/volready": scratch().dir() };
    await runImage(["prepare", "/mnt/data", "--group", "2000"], binds, capabilities).catch(() => {});
    return bash(tree, "stat -c '%g %a' . private private/key private/tool");
  }
  const prepared = "2000 2775\n2000 2770\n2000 660\n2000 4775\n";

  it("prepares a volume with the chart's capabilities", async () => {
    expect(await prepareWith(chart.daemon.securityContext.capabilities.add)).toBe(prepared);
  });

  it("scans ext4 with its own libext2fs, once it has the node's /dev as readDevices gives it", async () => {
    const path = mountDisk(scratch(), "ext4", { megabytes: 64, mkfsArgs: ["-b", "4096"] });
    // A directory that was made a moment ago and lacks the setgid bit would send the job to a walk.
    await bash(path, "chgrp -R 2000 .; chmod 2775 . lost+found; install -m 644 /dev/null new");
    const binds = { "/mnt/data": path, "/var/lib/volready": scratch().dir(), "/host/dev": "/dev" };
    const args = ["prepare", "/mnt/data", "--group", "2000", "--policy", "always", "--json"];
    const output = await runImage(args, binds, chart.daemon.securityContext.capabilities.add);
    expect(JSON.parse(output), output).toMatchObject({ strategy: "scanned" });
    expect(await bash(path, "stat -c '%g %a' new")).toBe("2000 664\n");
  });

  // SYS_ADMIN is for the mark of an unfinished walk, which a finished one does not show.
  it("needs each of them", async () => {
    // DAC_READ_SEARCH is for a scan, and would stand in for DAC_OVERRIDE here.
    const all: string[] = chart.daemon.securityContext.capabilities.add.filter(
      (name) => name !== "DAC_READ_SEARCH",
    );
    expect(await prepareWith(all)).toBe(prepared);
    for (const dropped of all.filter((name) => name !== "SYS_ADMIN")) {
      expect(await prepareWith(all.filter((name) => name !== dropped)), dropped).not.toBe(prepared);
    }
  });

  it("surveys a node from a one-off pod that has the node's root at /host", async () => {
    const host = scratch().dir(volumes);
    const volume = "var/lib/kubelet/pods/0b5c/volumes/kubernetes.io~csi/data";
    await bash(
      host,
      `mkdir -p ${volume}/mount/db; cd ${volume}; touch mount/db/{1,2,3}; chown -R 77 mount/db; chmod 700 mount/db
       echo '{"driverName": "example.csi.test", "specVolID": "data"}' > vol_data.json; mount --bind mount mount`,
    );
    const before = snapshot(join(host, volume, "mount"));
    const args = [...surveyOf("/host/var/lib/kubelet"), "--json"];
    expect(JSON.parse(await runImage(args, { "/host": host }, ["DAC_OVERRIDE"])).volumes).toMatchObject([
      { path: `/host/${volume}/mount`, inodes: 5, risks: [{ path: expect.stringContaining("db") }] },
    ]);
    expect(snapshot(join(host, volume, "mount"))).toEqual(before);
  });
});

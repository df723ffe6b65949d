// A fleet of varied claims is surveyed, what the survey prints is applied, and then every pod starts again.
import { mkdirSync, writeFileSync } from "node:fs";
import { beforeAll, describe, expect, it } from "vitest";
import { parse } from "yaml";
import { parseConfig } from "../../src/platform/config/parse.ts";
import { annotateCommands } from "../../src/tools/survey/values.ts";
import { startRig } from "../csi/rig.ts";
import { type ApiServer, startApiServer } from "../kubernetes/api-server.ts";
import { startRig as startNriRig } from "../nri/rig.ts";
import { accessTo, listTree, setUpAsKubelet } from "../promise/kubelet.ts";
import { asPod, prepareAsKubelet } from "../starts/setup.ts";
import { runCli } from "../support/cli.ts";
import type { Json } from "../support/daemon.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountBind } from "../support/mounts.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { postgres, postgresCommand } from "../support/postgres.ts";
import { run, shell, until } from "../support/run.ts";
import { withScratch } from "../support/scratch.ts";
import { publish } from "./node.ts";

const fsGroup = 2000;
// initdb wants a user that the system knows by name.
const nobody = 65534;
const files = (directory, count) => `mkdir -p ${directory}; (cd ${directory}; touch $(seq ${count}))`;

/** `script` fills a volume that kubelet has prepared. A `slow` one is on storage that takes long over each call. */
const fleet = {
  database: { users: [nobody], script: ":" },
  restored: {
    users: [1000],
    script: "install -d -m 700 -o 999 data; install -m 600 -o 999 /dev/null data/f",
  },
  foreign: { users: [1000], slow: true, script: `${files("old", 3000)}; chown -R 7:7 old; chmod -R o= old` },
  shared: {
    users: [1000, 1001],
    script: "install -d -m 700 -o 1000 a; install -m 600 -o 1000 /dev/null a/f",
  },
  large: { users: [1000], slow: true, script: `${files("cache", 3000)}; chown -R 1000 cache` },
  mixed: {
    users: [1000],
    script: "install -m 600 -o 1000 /dev/null key; install -d -m 700 -o 999 theirs; touch theirs/f",
  },
  // Its init container is root, whose private entries keep-private would spare too.
  initialised: {
    users: [1000],
    init: 0,
    script: "install -m 600 -o 1000 /dev/null key; install -m 600 /dev/null config",
  },
  tiny: { users: [1000], driver: "small.test", script: "install -o 1000 -m 644 /dev/null f" },
  disk: { users: [1000], plugin: "local-volume", slow: true, script: `${files("d", 3000)}; chown -R 1000 d` },
  squashed: { users: [1000], plugin: "nfs", script: "chgrp 0 .; chmod 00755 .; install -m 640 /dev/null f" },
  copied: { users: [1000], plugin: "nfs", script: "install -m 644 -o 7 -g 7 /dev/null f" },
  secret: { users: [1000], plugin: "nfs", script: "install -m 640 -g 2000 /dev/null tls.key" },
  sshd: { users: [undefined], plugin: "nfs", script: "mkdir -m 700 ssh; install -m 600 /dev/null ssh/key" },
  unnamed: { users: [undefined], plugin: "nfs", script: "install -m 644 /dev/null f" },
};

/** Runs the commands in a shell whose kubectl only writes down its arguments. */
function kubectlCalls(scratch, commands: string[]): string[][] {
  const directory = scratch.dir();
  writeFileSync(`${directory}/kubectl`, '#!/bin/sh\nprintf "%s\\0" "$@"; echo\n', { mode: 0o755 });
  const output = shell(directory, `PATH=$PWD:$PATH; ${commands.join("\n")}`);
  return output
    .split("\0\n")
    .slice(0, -1)
    .map((call) => call.split("\0"));
}

describeWith([fuse, postgres, program("setpriv", "openssl")], "following the survey's advice", () => {
  const scratch = useScratch();
  const volumes = {};
  let api: ApiServer;
  let text: string;
  let adviceOf: Json;
  let config: Json;
  let annotations: Json;

  const podSpec = (claimName, runAsUser) => ({
    securityContext: { runAsUser, fsGroup },
    volumes: [{ name: "data", persistentVolumeClaim: { claimName } }],
    initContainers: [fleet[claimName].init ?? []].flat().map((user) => ({
      name: "init",
      securityContext: { runAsUser: user },
      volumeMounts: [{ name: "data" }],
    })),
    containers: [{ name: "main", volumeMounts: [{ name: "data" }] }],
  });
  const survey = (node, ...flags) =>
    runCli(["survey", "--kubelet-dir", node, "--kubeconfig", api.kubeconfig(), ...flags], {
      env: { NODE_NAME: "node-one" },
    });

  function mountForPods(node, name, path) {
    const { users, plugin, driver = "disk.test" } = fleet[name];
    for (const user of users) {
      const { uid } = api.addPod(podSpec(name, user));
      const target = plugin
        ? `${node}/pods/${uid}/volumes/kubernetes.io~${plugin}/${name}`
        : publish(node, name, { podUid: uid, driver });
      mkdirSync(target, { recursive: true });
      mountBind(path, target);
    }
  }

  beforeAll(async () => {
    api = await startApiServer(scratch());
    const node = scratch().dir();
    for (const [name, { script, slow, plugin }] of Object.entries(fleet)) {
      const backing = scratch().dir();
      prepareAsKubelet(backing, fsGroup);
      shell(backing, script);
      const isRemote = slow || name === "squashed";
      const remote =
        isRemote && (await mountFuse(scratch(), { backing, delayMicroseconds: slow ? 10_000 : 0 }));
      volumes[name] = { backing, remote, path: remote ? remote.path : backing };
      api.addClaim(name, { volumeName: name });
      const spec = { accessModes: ["ReadWriteOnce"], storageClassName: plugin ?? "disks" };
      api.objects.set(`/api/v1/persistentvolumes/${name}`, { spec });
      mountForPods(node, name, volumes[name].path);
    }
    await volumes.squashed.remote.inject({ ops: ["chown", "chmod"], error: "EPERM" });
    const initdb = ["--no-sync", "-A", "trust", `${volumes.database.path}/pgdata`];
    run(...postgresCommand({ user: nobody, fsGroup }, "initdb", ...initdb));

    const [printed, { json }] = await Promise.all([
      survey(node, "--seconds=2"),
      survey(node, "--seconds=2", "--json"),
    ]);
    text = printed.stdout;
    adviceOf = Object.fromEntries(json.volumes.map(({ volume, advice }) => [volume, advice]));
    const [, yaml, commands] = /config\.yaml:\n\n(.*)\n\nThen .*:\n\n(.*)$/s.exec(text);
    config = parse(yaml);
    parseConfig(yaml, "the survey's config");
    annotations = Object.fromEntries(
      kubectlCalls(scratch(), [commands]).map(([, , , claim, ...pairs]) => [
        claim.replace("pvc/", ""),
        Object.fromEntries(pairs.map((pair) => pair.split("="))),
      ]),
    );
    for (const { remote } of Object.values(volumes)) if (remote) await remote.setDelay(0);
  });

  const verdictOf = (name) => adviceOf[name].verdict.join(" ");

  it("annotates only the claims that need a setting, and names only the driver that gains", () => {
    expect(annotations).toEqual({
      database: { "volready/modes": "keep-private" },
      mixed: { "volready/modes": "keep-private" },
      large: { "volready/backgroundAfterSeconds": "0.5" },
      copied: { "volready/policy": "always" },
    });
    expect(config.csi).toEqual([
      { driver: "disk.test", policy: "pod", allowAttributes: ["backgroundAfterSeconds", "modes"] },
    ]);
  });

  it("says that fast starts are unsafe where foreign files lie below a matching root, or users share a claim", () => {
    const unsafe = Object.keys(fleet).filter((name) => adviceOf[name].fastStartsAreSafe === false);
    expect(unsafe).toEqual(["restored", "foreign", "shared", "mixed", "initialised"]);
    expect(verdictOf("foreign")).toMatch(/unsafe for it: it holds files of another group \("old\/"/);
    expect(verdictOf("foreign")).not.toContain("OnRootMismatch");
    expect(adviceOf.foreign.defaultWaitSeconds).toBeLessThan(adviceOf.foreign.waitSeconds);
  });

  it("says why keep-private is wrong for another user's restore, and for a shared claim", () => {
    expect(verdictOf("restored")).toContain("They are another user's");
    expect(verdictOf("shared")).toContain("keep-private is unsafe");
    expect(verdictOf("initialised")).toContain("keep-private is unsafe");
    expect(text.match(/^Claim default\/shared /gm)).toHaveLength(1);
  });

  it("sends a local volume to OnRootMismatch", () => {
    expect(verdictOf("disk")).toMatch(
      /needs no volready: set fsGroupChangePolicy: OnRootMismatch.*nothing to gain/,
    );
  });

  it("prints no settings where there is nothing to gain", async () => {
    const node = scratch().dir();
    mountForPods(node, "tiny", volumes.tiny.path);
    const { stdout } = await survey(node);
    expect(stdout).toMatch(/\n\nThere is nothing to gain: no claim that was read needs volready.\n$/);
    expect(Object.keys((await survey(node, "--json")).json)).toEqual(["volumes", "warnings"]);
  });

  it("leaves no pod with less access than kubelet gives it, and the database starts", async () => {
    const [{ driver: _, ...entry }] = config.csi;
    const kubernetes = { kubeconfig: api.kubeconfig(), nodeName: "node-one" };
    // So slow that a pod with a head start finds the sweep unfinished.
    const rig = await startRig(scratch(), entry, { kubernetes, maxCallsPerSecond: 3000 });
    for (const name of ["database", "restored", "foreign", "shared", "large", "mixed", "initialised"]) {
      const { backing, path } = volumes[name];
      const twin = scratch().dir();
      run("cp", "-a", `${backing}/.`, twin);
      api.addClaim(name, { volumeName: "pv" }, annotations[name]);
      for (const user of fleet[name].users) {
        const pod = { user, fsGroup };
        const volume = rig.volume(path, { podUid: api.addPod(podSpec(name, user)).uid });
        await until("the pod starts", async () => (await volume.publish()).code === "OK");
        const given = listTree(backing);
        setUpAsKubelet(twin, pod);
        const lacking = [...listTree(twin)].filter(
          ([entry, stats]) => accessTo(stats, pod) & ~accessTo(given.get(entry), pod),
        );
        expect([name, lacking.map(([entry]) => entry)]).toEqual([name, []]);
      }
      volumes[name].twin = twin;
    }
    expect((await rig.jobs()).filter(({ strategy }) => strategy === "swept")).toMatchObject([
      { pod: { claim: "large" } },
    ]);

    const query = (root) => {
      const server = postgresCommand(
        { user: nobody, fsGroup },
        "postgres",
        "--single",
        "-D",
        `${root}/pgdata`,
        "postgres",
      );
      return shell("/", `echo 'select 6 * 7' | ${server.join(" ")} 2>&1 || :`);
    };
    expect(query(volumes.database.path)).toContain('"42"');
    expect(query(volumes.database.twin)).toContain("invalid permissions");
  });

  it("promises no gain where the default modes would change nothing, or the pod may well be root", () => {
    for (const name of ["secret", "sshd"]) expect(verdictOf(name)).toMatch(/Nothing .* needs to be opened/);
    expect(verdictOf("unnamed")).toMatch(/only root can write "f".*runAsUser.*nothing to gain/);
  });

  async function startOnExport(name: string) {
    const rig = await startNriRig(scratch(), config.nri);
    const source = { storageClassName: "nfs", hostPath: undefined, nfs: { server: "nfs.test", path: "/" } };
    const claim = rig.claim(source, annotations[name]);
    const pod = rig.pod([claim]);
    const point = pod.pathOf("nfs", claim.volumeName);
    mkdirSync(point, { recursive: true });
    mountBind(volumes[name].path, point);
    return pod.start();
  }

  it("lets the pod of a squashed export start, with its files as they were", async () => {
    expect(verdictOf("squashed")).toContain("unless the export squashes root");
    const pod = await startOnExport("squashed");
    await until("the pod is told", () => pod.events().length > 0);
    expect(shell(volumes.squashed.backing, "stat -c '%g %a' . f")).toBe("0 755\n0 640\n");
  });

  it("opens a file that was copied in below an export's matching root", async () => {
    const write = () => asPod(1000, fsGroup, volumes.copied.backing, "echo more >> f");
    expect(write).toThrow(/denied/);
    await startOnExport("copied");
    write();
  });
});

describe("the commands that the survey prints", () => {
  it("keep a name as one word, whatever it holds", () =>
    withScratch(async (scratch) => {
      const pod = { namespace: "a b", claim: "$(touch x)'; `id`" };
      const commands = annotateCommands(
        [{ pod, advice: { settings: { modes: "keep-private" } } }],
        "my cluster",
      );
      expect(kubectlCalls(scratch, commands)).toEqual([
        [
          "annotate",
          "--overwrite",
          "--context=my cluster",
          "--namespace=a b",
          `pvc/${pod.claim}`,
          "volready/modes=keep-private",
        ],
      ]);
    }));
});

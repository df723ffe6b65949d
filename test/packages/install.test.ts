// Each way to install, tried outside the checkout, must run the main job and the daemon.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { librariesOf, whyRuntimeCannotShip } from "../../scripts/release/runtime.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { notPreparedFor } from "../support/oracle.ts";
import { projectRoot, until } from "../support/run.ts";
import type { Scratch } from "../support/scratch.ts";
import { bash, buildRelease } from "./release.ts";

const group = process.getuid?.() === 0 ? 2000 : Number(process.getgid?.());
const npmInstall =
  "echo {} > package.json; npm install --prefer-offline --no-audit --no-fund --loglevel=error";

async function newTree(scratch: Scratch): Promise<string> {
  const tree = scratch.dir();
  await bash(tree, "mkdir -m 700 sub; install -m 400 /dev/null sub/key; ln -s sub link");
  expect(notPreparedFor(tree, group)).not.toEqual([]);
  return tree;
}

async function expectMainJob(scratch: Scratch, volready: string, flags = ""): Promise<void> {
  const tree = await newTree(scratch);
  const prepare = `${volready} prepare ${tree} --group ${group} --json ${flags || `--state-dir ${scratch.dir()}`}`;
  expect(JSON.parse(await bash("/", prepare))).toMatchObject({ state: "done", scanned: 4 });
  expect(notPreparedFor(tree, group)).toEqual([]);
  expect(JSON.parse(await bash("/", prepare))).toMatchObject({ state: "skipped" });
}

/** With a proxy that reads pods, so that every library that is loaded on demand must be there. */
async function expectDaemon(scratch: Scratch, volready: string): Promise<void> {
  const home = scratch.dir();
  const [socket, proxy, kubeconfig] = ["api.sock", "proxy.sock", "kubeconfig"].map((name) =>
    join(home, name),
  );
  const cluster = {
    "current-context": "test",
    contexts: [{ name: "test", context: { cluster: "test", user: "test" } }],
    // Never contacted: no pod is asked for.
    clusters: [{ name: "test", cluster: { server: "https://volready.invalid" } }],
    users: [{ name: "test", user: { token: "none" } }],
  };
  const config = {
    socket,
    stateDir: join(home, "state"),
    allowedPaths: [`${scratch.path}/*`],
    quota: { projectsFile: join(home, "projects"), projidFile: join(home, "projid") },
    kubernetes: { kubeconfig, nodeName: "test" },
    csi: [{ listen: proxy, upstream: join(home, "driver.sock"), fsGroupPolicy: "File", policy: "pod" }],
  };
  writeFileSync(`${kubeconfig}`, JSON.stringify(cluster));
  writeFileSync(join(home, "config.yaml"), JSON.stringify(config));

  const daemon = spawn(volready, ["serve", "--config", join(home, "config.yaml")], { cwd: "/" });
  const closed = once(daemon, "close");
  let log = "";
  daemon.stderr.on("data", (text) => {
    log += text;
  });
  try {
    await until("the daemon listens", () => {
      if (daemon.exitCode !== null) throw new Error(log);
      return existsSync(`${socket}`) && existsSync(`${proxy}`);
    });
    await expectMainJob(scratch, volready, `--socket ${socket}`);
  } finally {
    daemon.kill();
    await closed;
  }
  expect(daemon.exitCode, log).toBe(0);
}

describeWith([program("objdump"), whyRuntimeCannotShip], "the tarball", () => {
  const scratch = useScratch();

  it("runs wherever it is unpacked, through a symlink, with no Node on the PATH", async () => {
    const prefix = scratch().dir();
    const archive = await buildRelease("tarball", prefix);
    await bash(
      prefix,
      `sha256sum -c SHA256SUMS; tar -xf ${archive} --strip-components=1
       mkdir path; ln -s "$(command -v readlink)" ../bin/volready path/`,
    );
    await expectMainJob(scratch(), `PATH=${prefix}/path volready`);
    await expectDaemon(scratch(), `${prefix}/bin/volready`);

    const notices = readFileSync(join(prefix, "share/doc/volready/LICENSE.modules"), "utf8");
    for (const name of ["zod", "commander", "fastify", "node-addon-api"])
      expect(notices).toContain(`==== ${name} `);
  });
});

describeWith([program("git", "npm", "objdump")], "the npm package", () => {
  const scratch = useScratch();
  let repository: string;

  // The working tree as it is, edits included, in a repository of its own.
  beforeAll(async () => {
    repository = scratch().dir();
    await bash(
      projectRoot,
      `git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -x -C ${repository}
       cd ${repository}; git init -q; git add -A
       git -c user.name=test -c user.email=test@example.invalid -c commit.gpgSign=false commit -qm snapshot`,
    );
  });

  // npm installs the development packages and compiles the addon for this.
  it("installs from a git URL", { timeout: 900_000 }, async () => {
    const project = scratch().dir();
    await bash(project, `${npmInstall} git+file://${repository}`);
    await expectMainJob(scratch(), `${project}/node_modules/.bin/volready`);
  });

  it("installs from npm pack with install scripts off, and is a typed library too", async () => {
    const project = scratch().dir();
    const archive = (await bash(projectRoot, `npm pack --silent --pack-destination ${project}`)).trim();
    await bash(project, `${npmInstall} --ignore-scripts ./${archive}`);
    await expectMainJob(scratch(), `${project}/node_modules/.bin/volready`);
    await expectDaemon(scratch(), `${project}/node_modules/.bin/volready`);

    const addon = `${project}/node_modules/volready/prebuilds/linux-${process.arch}/volready.glibc.node`;
    expect(librariesOf(addon).join()).not.toContain("libstdc++");

    const tree = await newTree(scratch());
    const source = `
      import { prepare } from "volready";
      prepare({ path: "${tree}", group: ${group} }, { stateDir: "${scratch().dir()}" })
        .then((result) => console.log(result.scanned.toFixed()));
      // @ts-expect-error
      export const wrong = () => prepare({ path: 1 });`;
    for (const file of ["main.mts", "main.cts"]) writeFileSync(join(project, file), source);
    const modules = join(projectRoot, "node_modules");
    const tsc = `${modules}/.bin/tsc --strict --module node16 --types node --typeRoots ${modules}/@types`;
    expect(await bash(project, `${tsc} main.mts main.cts; node main.mjs; node main.cjs`)).toMatch(
      /^4\n\d\n$/,
    );
    expect(notPreparedFor(tree, group)).toEqual([]);
  });
});

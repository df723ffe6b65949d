// Each way to install, tried outside the checkout, must run the main job and the daemon.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { librariesOf, toolchain } from "../../scripts/release/runtime.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { notPreparedFor } from "../support/oracle.ts";
import { projectRoot, until } from "../support/run.ts";
import type { Scratch } from "../support/scratch.ts";
import { publish, surveyOf } from "../survey/node.ts";
import { binariesIn, expectMainJob, group, newTree } from "./installed.ts";
import { bash, buildRelease, canPack } from "./release.ts";

const npmInstall =
  "echo {} > package.json; npm install --prefer-offline --no-audit --no-fund --loglevel=error";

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

describeWith([canPack], "the tarball", () => {
  const scratch = useScratch();
  let prefix: string;
  beforeAll(async () => {
    prefix = scratch().dir();
    const archive = await buildRelease("tarball", prefix);
    await bash(prefix, `sha256sum -c SHA256SUMS; tar -xf ${archive} --strip-components=1`);
  });

  it("runs wherever it is unpacked, through a symlink, with no Node on the PATH", async () => {
    await bash(prefix, `mkdir path; ln -s "$(command -v readlink)" ../bin/volready path/`);
    await expectMainJob(scratch(), `PATH=${prefix}/path volready`);
    await expectDaemon(scratch(), `${prefix}/bin/volready`);

    const notices = readFileSync(join(prefix, "share/doc/volready/LICENSE.modules"), "utf8");
    for (const name of ["zod", "commander", "fastify", "node-addon-api"])
      expect(notices).toContain(`==== ${name} `);
  });

  it("holds the manual page, the completions, both units and what goes with them", async () => {
    await bash(
      prefix,
      `zcat share/man/man1/volready.1.gz | cmp - <(bin/volready manual)
       cmp share/bash-completion/completions/volready <(bin/volready completion bash)
       cmp share/zsh/site-functions/_volready <(bin/volready completion zsh)
       cmp share/fish/vendor_completions.d/volready.fish <(bin/volready completion fish)
       diff share/volready '${projectRoot}/systemd' -x '*.service' -x hooks.d -x monitoring`,
    );
    expect(await bash(prefix, "ls lib/systemd/system")).toBe("volready-guard.service\nvolready.service\n");
  });

  it("surveys a node, for which it starts its own runtime again", async () => {
    const kubeletDir = scratch().dir();
    const path = publish(kubeletDir, "data");
    await bash(path, "touch 1 2 3");
    const report = await bash("/", `${prefix}/bin/volready ${surveyOf(kubeletDir).join(" ")} --json`);
    expect(JSON.parse(report).volumes).toMatchObject([{ path, inodes: 4 }]);
  });

  it("holds Node 24, with its licence and those of its libraries", async () => {
    expect(await bash(prefix, "libexec/volready/bin/node --version")).toMatch(/^v24\./);
    const notices = readFileSync(join(prefix, "share/doc/volready/LICENSE.node"), "utf8");
    for (const name of ["nodejs", "openssl", "icu", "libuv"]) expect(notices).toContain(`==== ${name} `);
  });

  it("has no binary that needs a glibc after 2.28, or that loads code from the builder's directories", async () => {
    const binaries = await binariesIn(prefix);
    expect(binaries.map(({ file }) => file).join()).toMatch(/volready\.glibc\.node.*bin\/node.*libnode/);
    expect(binaries.filter(({ glibcMinor }) => glibcMinor > 28)).toEqual([]);
    expect(
      binaries.flatMap(({ searched }) => searched).filter((path) => !path.startsWith("$ORIGIN")),
    ).toEqual([]);
    expect(await bash(prefix, "strings libexec/volready/lib/libcrypto.so.* | grep ^OPENSSLDIR:")).toBe(
      'OPENSSLDIR: "/usr/libexec/volready/ssl"\n',
    );
  });

  it("is refused with a Node for another architecture", async () => {
    const build = `node_modules/.bin/tsx scripts/dist.ts --output ${scratch().dir()} --arch arm64 --node ${process.execPath}`;
    await expect(bash(projectRoot, build)).rejects.toThrow("not for arm64");
  });

  it("prepares a tree on glibc 2.28 itself", async () => {
    const libraries = join((await toolchain(process.arch)).sysroot, "lib64");
    const node = `${libraries}/ld-2.28.so --inhibit-cache --library-path ${libraries} ${prefix}/libexec/volready/bin/node`;
    expect(await bash("/", `${node} -p 'process.report.getReport().header.glibcVersionRuntime'`)).toBe(
      "2.28\n",
    );
    await expectMainJob(scratch(), `${node} ${prefix}/lib/volready/dist/cli.cjs`);
  });
});

describeWith([program("objdump", "readelf")], "the tarball, where micromamba is missing", () => {
  const scratch = useScratch();

  it("holds the Node that ran the build, and says what that costs", async () => {
    const [path, prefix] = [scratch().dir(), scratch().dir()];
    await bash(path, "ln -s /bin/false micromamba");
    const build = `PATH=${path}:$PATH node_modules/.bin/tsx scripts/dist.ts --output ${prefix} tarball 2>&1`;
    expect(await bash(projectRoot, build)).toContain("need a glibc as new as this machine's");
    await bash(
      prefix,
      `tar -xf *.tar.gz --strip-components=1; cmp libexec/volready/bin/node ${process.execPath}`,
    );
    await expectMainJob(scratch(), `${prefix}/bin/volready`);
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

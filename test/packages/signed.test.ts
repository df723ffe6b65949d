// The whole release, signed with a throwaway key and pushed to a registry on loopback.
// The addon takes minutes to compile for arm64, so only `npm run test:stress` builds both architectures.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { dirname, join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import manifest from "../../package.json" with { type: "json" };
import { architectures, runtimeFor } from "../../scripts/release/runtime.ts";
import { tool } from "../../scripts/release/tools.ts";
import { cached } from "../guest/cache.ts";
import { describeWith, program, root, useScratch } from "../support/needs.ts";
import { projectRoot, stress, until } from "../support/run.ts";
import { documented } from "./documented.ts";
import { helm } from "./helm.ts";
import { binariesIn, expectMainJob } from "./installed.ts";
import { bash, canPack } from "./release.ts";

const { version } = manifest;
const built = stress ? (["x64", "arm64"] as const) : (["x64"] as const);
const recipe = (name: string) => cached(name, join(import.meta.dirname, `recipes/${name}.sh`));
const needs = [
  canPack,
  root,
  program("mmdebstrap", "qemu-aarch64", "rpmbuild", "umoci", "skopeo", "openssl"),
];

describeWith(needs, "a signed release", () => {
  const scratch = useScratch();
  /** Each host beyond loopback that a program has asked for. */
  const outside: string[] = [];
  let home: string;
  let files: string;
  let registry: string;
  let arm64System: string;
  let environment: string;
  let pushed: string;
  const run = (directory: string, script: string) => bash(directory, `${environment}\n${script}`);
  const release = (flags: string) => run(projectRoot, `node_modules/.bin/tsx scripts/release.ts ${flags}`);

  async function startRegistry(): Promise<string> {
    await bash(
      home,
      `openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=registry \\
         -addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt`,
    );
    const config = {
      version: "0.1",
      storage: { filesystem: { rootdirectory: join(home, "storage") } },
      http: { addr: "127.0.0.1:0", tls: { certificate: join(home, "tls.crt"), key: join(home, "tls.key") } },
    };
    writeFileSync(join(home, "registry.yaml"), JSON.stringify(config));
    const server = spawn(join(await recipe("registry"), "docker-registry"), ["serve", "registry.yaml"], {
      cwd: home,
      stdio: ["ignore", "ignore", "pipe"],
    });
    const exited = once(server, "exit");
    scratch().defer(() => server.kill() && exited);
    let log = "";
    server.stderr.on("data", (text) => {
      log += text;
    });
    return until("the registry listens", () => {
      if (server.exitCode !== null) throw new Error(log);
      return /listening on (127\.0\.0\.1:\d+)/.exec(log)?.[1];
    });
  }

  /** Go's programs send every request to this proxy, unless it is for loopback. It passes none on. */
  async function startDeadEnd(): Promise<string> {
    const proxy = createServer((request) => outside.push(`${request.url}`) && request.destroy());
    proxy.on("connect", (request, socket) => outside.push(`${request.url}`) && socket.destroy());
    await once(proxy.listen(0, "127.0.0.1"), "listening");
    scratch().defer(() => proxy.close());
    return `http://127.0.0.1:${proxy.address().port}`;
  }

  beforeAll(async () => {
    [home, files] = [scratch().dir(), scratch().dir()];
    // All downloads come first, since the release then runs with no way out.
    await Promise.all([runtimeFor("x64"), tool("syft"), tool("helm")]);
    let archFlags = "--arch x64";
    if (stress) {
      // Debian's Node stands in for conda-forge's, which not every mirror of conda-forge has for arm64.
      arm64System = join(await recipe("arm64-system"), "root");
      const arm64Node = join(arm64System, "usr/bin/node");
      await runtimeFor("arm64", arm64Node);
      archFlags = `--node-arm64 ${arm64Node}`;
    }
    registry = await startRegistry();
    const proxy = await startDeadEnd();
    environment = `export PATH=${dirname(await tool("cosign"))}:$PATH COSIGN_PASSWORD=throwaway
      export SSL_CERT_FILE=${home}/tls.crt DOCKER_CONFIG=${home} REGISTRY_AUTH_FILE=${home}/auth.json
      export {HTTP_PROXY,HTTPS_PROXY,http_proxy,https_proxy}=${proxy} NO_PROXY= no_proxy=`;
    await run(home, "cosign generate-key-pair; cosign generate-key-pair --output-key-prefix other");

    const printed = await release(
      `--key ${home}/cosign.key --push ${registry}/volready --output ${files} ${archFlags}`,
    );
    pushed = `${printed.trim().split("\n").pop()}`;
  }, 1_800_000);

  const verifyFiles = documented("install", "cosign verify-blob");
  const verifyImage = () => documented("install", "cosign verify ").replace("REGISTRY", registry);

  /** A user's download of some files, with the public key beside them. */
  async function download(key = "cosign.pub"): Promise<string> {
    const directory = scratch().dir();
    await bash(directory, `cp ${files}/{SHA256SUMS*,*chart*} .; cp ${home}/${key} cosign.pub`);
    return directory;
  }

  it("has every artefact for each architecture, each with its checksum", async () => {
    const artefacts = [
      ...built.flatMap((arch) => [
        `volready-${version}-linux-${arch}.tar.gz`,
        `volready_${version}_${architectures[arch].debian}.deb`,
        `volready-${version}-1.${architectures[arch].gnu}.rpm`,
        `volready-${version}-${architectures[arch].debian}.spdx.json`,
      ]),
      `volready-${version}.oci.tar`,
      `volready-chart-${version}.tgz`,
    ];
    expect(readdirSync(files).sort()).toEqual(
      [...artefacts, "SHA256SUMS", "SHA256SUMS.sigstore.json"].sort(),
    );
    const checked = (await bash(files, "sha256sum -c SHA256SUMS")).trim().split("\n");
    expect(checked.sort()).toEqual(artefacts.map((name) => `${name}: OK`).sort());
  });

  it("is verified by the documented command, unless a file, the checksums or the key differ", async () => {
    const directory = await download();
    expect(await run(directory, verifyFiles)).toContain(`volready-chart-${version}.tgz: OK`);
    await bash(directory, "echo more >> *chart*");
    await expect(run(directory, verifyFiles)).rejects.toThrow("did NOT match");
    await bash(directory, "sha256sum *chart* > SHA256SUMS");
    await expect(run(directory, verifyFiles)).rejects.toThrow(/failed to verify|invalid signature/);
    await expect(run(await download("other.pub"), verifyFiles)).rejects.toThrow(
      /failed to verify|invalid signature/,
    );
  });

  it("pushes one index of the architectures, to which the chart is pinned", async () => {
    const index = await run(
      home,
      `skopeo inspect --raw docker://${registry}/volready:${version} | tee index.json`,
    );
    expect(JSON.parse(index).manifests.map(({ platform }) => platform.architecture)).toEqual(
      built.map((arch) => architectures[arch].debian),
    );
    const digest = `sha256:${(await bash(home, "sha256sum index.json")).slice(0, 64)}`;
    expect(pushed).toBe(`${registry}/volready@${digest}`);

    const chart = join(files, `volready-chart-${version}.tgz`);
    const objects = await helm("template", chart, "--set=drivers={a.test},prometheusRule.enabled=true");
    const image = new RegExp(`image: "${registry}/volready(:${version})?@${digest}"`, "g");
    expect(objects.match(image)).toHaveLength(2);
    expect(objects).toContain("VolreadyDown");
  });

  if (stress) {
    it("has an arm64 image that prepares a tree under emulation", async () => {
      const directory = scratch().dir();
      await run(
        directory,
        `skopeo --insecure-policy --override-arch arm64 copy -q docker://${pushed} oci:layout:test
       umoci unpack --image layout:test bundle; rm -r bundle/rootfs/{etc,run,var}`,
      );
      const image = join(directory, "bundle/rootfs");
      await expectMainJob(
        scratch(),
        `qemu-aarch64 -L ${image} ${image}/usr/libexec/volready/bin/node ${image}/usr/lib/volready/dist/cli.cjs`,
      );
    });

    it("has an arm64 tarball that prepares a tree under emulation, with an addon for glibc 2.28", async () => {
      const prefix = scratch().dir();
      await bash(prefix, `tar -xf ${files}/*-arm64.tar.gz --strip-components=1`);
      expect(await binariesIn(prefix)).toMatchObject([
        { file: expect.stringContaining("linux-arm64"), machine: "AArch64", glibcMinor: 28, searched: [] },
        { file: "./libexec/volready/bin/node", machine: "AArch64" },
      ]);
      const node = `qemu-aarch64 -L ${arm64System} ${prefix}/libexec/volready/bin/node`;
      await expectMainJob(scratch(), `${node} ${prefix}/lib/volready/dist/cli.cjs`);
    });
  }

  it("has an SBOM that names the runtime, its libraries, and modules inside the bundle too", () => {
    const { packages } = JSON.parse(readFileSync(join(files, `volready-${version}-amd64.spdx.json`), "utf8"));
    const versions = Object.fromEntries(packages.map(({ name, versionInfo }) => [name, versionInfo]));
    const lock = JSON.parse(readFileSync(join(projectRoot, "package-lock.json"), "utf8")).packages;
    for (const name of Object.keys(manifest.dependencies)) {
      expect([name, versions[name]]).toEqual([name, lock[`node_modules/${name}`].version]);
    }
    expect(versions).toMatchObject({
      nodejs: expect.stringMatching(/^24\./),
      openssl: expect.stringMatching(/^3\./),
      glibc: "2.28",
    });
  });

  it("has an image that the documented command verifies, until another image takes its tag", async () => {
    const directory = await download();
    expect(await run(directory, verifyImage())).toContain(pushed.split("@")[1]);
    await expect(run(await download("other.pub"), verifyImage())).rejects.toThrow(
      /no matching|failed to verify/,
    );
    // One architecture's manifest alone is an image that was not signed.
    await run(
      directory,
      `skopeo --insecure-policy copy -q docker://${pushed} docker://${registry}/volready:${version}`,
    );
    await expect(run(directory, verifyImage())).rejects.toThrow("no signatures found");
  });

  it("refuses a missing key, a wrong password, a tag and an unknown architecture before it builds anything", async () => {
    const output = scratch().dir();
    const key = `--output ${output} --key ${home}/cosign.key`;
    await expect(release(`--output ${output}`)).rejects.toThrow("name the key");
    await expect(release(`${key} --push ${registry}/volready:1`)).rejects.toThrow("with no tag");
    await expect(release(`${key} --arch s390x`)).rejects.toThrow("takes x64 or arm64");
    const wrongPassword = `COSIGN_PASSWORD=wrong node_modules/.bin/tsx scripts/release.ts ${key}`;
    await expect(run(projectRoot, wrongPassword)).rejects.toThrow("decryption failed");
    expect(readdirSync(output)).toEqual([]);
  });

  it("asked for nothing beyond loopback", () => expect(outside).toEqual([]));
});

describeWith([program("micromamba")], "the release workflow", () => {
  it("passes actionlint, and calls the same command", async () => {
    const workflow = ".github/workflows/release.yaml";
    expect(await bash(projectRoot, `${await tool("actionlint")} ${workflow}`)).toBe("");
    expect(readFileSync(join(projectRoot, workflow), "utf8")).toMatch(
      /run: npm run release -- --key \S+ --push /,
    );
  });
});

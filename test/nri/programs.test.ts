// Debian's PostgreSQL and sshd, run as their users before and after their claim is served with default settings.
import { execFileSync } from "node:child_process";
import { beforeAll, expect, it } from "vitest";
import { describeWith, mounts, program, useScratch } from "../support/needs.ts";
import { notPreparedFor } from "../support/oracle.ts";
import { postgres, postgresCommand } from "../support/postgres.ts";
import { run, shell } from "../support/run.ts";
import { type Rig, startRig } from "./rig.ts";

const nobody = { user: 65534, fsGroup: 2000 };

describeWith(
  [mounts, postgres, program("setpriv", "ssh", "/usr/sbin/sshd")],
  "a program on a served claim",
  () => {
    const scratch = useScratch();
    let rig: Rig;
    let database: string;

    const asNobody = (input: string, name: string, ...args: string[]) => {
      const [command, ...rest] = postgresCommand(nobody, name, ...args);
      return execFileSync(command, rest, {
        input,
        cwd: "/",
        env: { PATH: process.env.PATH },
        stdio: "pipe",
      }).toString();
    };
    const answerOf = (data: string) =>
      asNobody("select 6 * 7 as answer", "postgres", "--single", "-F", "-D", data, "postgres");

    beforeAll(async () => {
      rig = await startRig(scratch(), { allowAttributes: ["modes", "owner"] });
      database = scratch().dir();
      shell(database, "chown nobody .");
      asNobody("", "initdb", "--no-sync", "--no-locale", "--wal-segsize=1", database);
    });

    /** Each of `users` is one container's, and is named only by the runtime unless it is undefined. */
    async function serve(claim, users: (number | undefined)[]) {
      const containers = users.map((_, at) => ({
        name: `c${at}`,
        volumeMounts: [{ name: claim.entry.name }],
      }));
      const pod = rig.pod([claim], { securityContext: { fsGroup: 2000 }, containers });
      for (const [at, uid] of users.entries()) if (uid !== undefined) pod.users[`c${at}`] = { uid, gid: uid };
      await pod.start(containers.map(({ name }) => name));
    }

    it.each([
      ["the claim's root", ".", [65534]],
      ["the claim's root, for an unknown user", ".", [undefined]],
      ["a directory below the root", "pgdata", [65534]],
      ["a directory below the root, started by root beside a sidecar", "pgdata", [0, 1000]],
    ])("PostgreSQL still runs on %s", async (_, directory, users) => {
      const claim = rig.claim();
      shell(claim.path, `chmod 755 .; cp -a ${database}/. ${directory}`);
      expect(answerOf(`${claim.path}/${directory}`)).toContain('answer = "42"');
      await serve(claim, users);
      expect(answerOf(`${claim.path}/${directory}`)).toContain('answer = "42"');
    });

    it("PostgreSQL runs on another user's restore only once it is served with owner: pod", async () => {
      const claim = rig.claim({}, { "volready/owner": "pod" });
      shell(claim.path, `cp -a ${database}/. .; chown -R 999:999 .`);
      expect(() => answerOf(claim.path)).toThrow(/Permission denied|wrong ownership/);
      await rig.pod([claim], { securityContext: { runAsUser: 65534, fsGroup: 2000 } }).start();
      expect(answerOf(claim.path)).toContain('answer = "42"');
    });

    it("git commits to another user's restored repository only once it is served", async () => {
      const claim = rig.claim();
      const git = "git -c safe.directory='*' -c user.name=test -c user.email=test@example.com";
      shell(claim.path, `${git} init -q; ${git} commit -qm one --allow-empty; chown -R 7:7 .; chmod -R o= .`);
      const commit = () =>
        shell(
          claim.path,
          `HOME=/nonexistent setpriv --reuid=1000 --regid=1000 --groups=2000 ${git} commit -qm two --allow-empty`,
        );
      expect(commit).toThrow(/Permission denied|not a git repository/);
      await serve(claim, [1000]);
      commit();
      expect(notPreparedFor(`${claim.path}/.git/refs/tags`, 2000)).toEqual([]);
    });

    function sshClaim(annotations = {}) {
      const [claim, outside] = [rig.claim({}, annotations), scratch().dir()];
      const home = `${claim.path}/home/git`;
      shell(
        claim.path,
        `chmod 755 .; mkdir -m 700 ssh; mkdir home; mkdir -m 750 ${home}; mkdir -m 700 ${home}/.ssh
       for key in ssh/host_key ${outside}/key; do ssh-keygen -qt ed25519 -N '' -f $key; done
       install -m 600 ${outside}/key.pub ${home}/.ssh/authorized_keys; chown -R 1234:1234 ${home}
       { grep -E '^(root|sshd):' /etc/passwd; echo 'git:*:1234:1234::${home}:/bin/sh'; } > ${outside}/passwd`,
      );
      // The server speaks on its standard input, and has its accounts and /run in a mount namespace of its own.
      const server = `/usr/sbin/sshd -ie -f /dev/null -h ${claim.path}/ssh/host_key`;
      const script = `mount --bind ${outside}/passwd /etc/passwd; mount -t tmpfs run /run; mkdir -m 755 /run/sshd
      ssh -F /dev/null -i ${outside}/key -o BatchMode=yes -o IdentityAgent=none -o StrictHostKeyChecking=no \
        -o UserKnownHostsFile=/dev/null -o ProxyCommand='${server}' git@localhost id -u`;
      return { claim, logIn: () => run("unshare", "-m", "sh", "-ec", script) };
    }

    it.each([
      ["is root", [0]],
      ["has an unknown user", [undefined]],
      ["is root, beside a sidecar that is not", [0, 1000]],
    ])("sshd still takes its host key and its user's key if its container %s", async (_, users) => {
      const { claim, logIn } = sshClaim();
      expect(logIn()).toBe("1234\n");
      await serve(claim, users);
      expect(logIn()).toBe("1234\n");
    });

    it("sshd refuses its host key after kubelet's modes, which shows that these tests can fail", async () => {
      const { claim, logIn } = sshClaim({ "volready/modes": "kubelet" });
      await serve(claim, [0]);
      expect(logIn).toThrow(/too open/);
    });
  },
);

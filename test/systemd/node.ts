import { writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { build } from "esbuild";
import { encode, type Message, type MethodName, methods } from "../csi/protocol.ts";
import { Guest, whyNoGuest } from "../guest/guest.ts";
import { buildRelease, canPack } from "../packages/release.ts";
import { hasHistory } from "../packages/released.ts";
import { program } from "../support/needs.ts";

export const needs = [() => whyNoGuest("systemd"), program("dpkg-deb", "rpmbuild"), canPack, hasHistory];

export const socket = "/run/volready/volready.sock";
export const podVolumes = "/var/lib/kubelet/pods/p/volumes/kubernetes.io~csi";

/** A worker node with systemd and SELinux enforcing, on which the .deb has just been installed. */
export async function bootNode(): Promise<{ guest: Guest; deb: string }> {
  const guest = await Guest.boot({ kind: "systemd", disks: [320, 64] });
  try {
    const deb = `/share/${basename(await buildRelease("deb", guest.share))}`;
    await guest.output(`dpkg --force-unsafe-io -i ${deb}`);
    return { guest, deb };
  } catch (error) {
    await guest.stop();
    throw error;
  }
}

export const driver = "direct.csi.test";

/** Starts the kubelet tests' driver, which registers itself under the name `driver`. */
export async function startDriver(guest: Guest): Promise<void> {
  await build({
    entryPoints: [join(import.meta.dirname, "../kubelet/inside/drivers.ts")],
    outfile: join(guest.share, "drivers.cjs"),
    bundle: true,
    platform: "node",
    logLevel: "error",
  });
  await guest.output(`setsebool allow_execmem 1
    node /share/drivers.cjs &> /var/log/drivers.log &
    until [ -S /var/lib/kubelet/plugins_registry/${driver}.sock ]; do kill -0 $!; sleep 1; done`);
}

/** One gRPC call, which must succeed. curl makes it, since another Node would take the guest long to start. */
export async function call(
  guest: Guest,
  socket: string,
  method: MethodName,
  request: Message,
): Promise<void> {
  const message = encode(methods[method].request, request);
  const header = Buffer.alloc(5);
  header.writeUInt32BE(message.length, 1);
  writeFileSync(join(guest.share, method), Buffer.concat([header, message]));
  const answer =
    await guest.output(`curl -sS --http2-prior-knowledge --unix-socket ${socket} -D - -o /dev/null \\
    -H content-type:application/grpc -H te:trailers --data-binary @/share/${method} http://csi${methods[method].path}`);
  if (!/^grpc-status: 0\r?$/m.test(answer)) throw new Error(`${method} failed:\n${answer}`);
}

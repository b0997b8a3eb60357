import static org.apache.spark.sql.catalyst.util.MathUtils.pmod;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.apache.spark.HashPartitioner;
import org.apache.spark.unsafe.Platform;
import org.apache.spark.unsafe.hash.Murmur3_x86_32;

/**
 * Spark's hashes at their best: its own classes in bare loops over primitive arrays, with no job around them.
 * Each line of input names a loop, a thread count and for how many seconds to repeat it. The reply is the best
 * time, and the ids go to a file.
 */
public class SparkLoops {
    interface Loop {
        void run(int[] ids, int start, int stop);
    }

    static void hashCodes(long[] keys, HashPartitioner partitioner, int[] ids, int start, int stop) {
        for (int row = start; row < stop; row++) ids[row] = partitioner.getPartition(keys[row]);
    }

    static void sqlLongs(long[] keys, int n, int[] ids, int start, int stop) {
        for (int row = start; row < stop; row++) ids[row] = pmod(Murmur3_x86_32.hashLong(keys[row], 42), n);
    }

    static void sqlStrings(byte[] text, int[] offsets, int n, int[] ids, int start, int stop) {
        for (int row = start; row < stop; row++) {
            long address = Platform.BYTE_ARRAY_OFFSET + offsets[row];
            ids[row] = pmod(Murmur3_x86_32.hashUnsafeBytes(text, address, offsets[row + 1] - offsets[row], 42), n);
        }
    }

    /** The same two with a remainder that is not Spark's: its own branches on the sign, which is unpredictable. */
    static void sqlLongsBranchFree(long[] keys, int n, int[] ids, int start, int stop) {
        for (int row = start; row < stop; row++) ids[row] = branchFree(Murmur3_x86_32.hashLong(keys[row], 42), n);
    }

    static void sqlStringsBranchFree(byte[] text, int[] offsets, int n, int[] ids, int start, int stop) {
        for (int row = start; row < stop; row++) {
            long address = Platform.BYTE_ARRAY_OFFSET + offsets[row];
            int length = offsets[row + 1] - offsets[row];
            ids[row] = branchFree(Murmur3_x86_32.hashUnsafeBytes(text, address, length, 42), n);
        }
    }

    static int branchFree(int hash, int n) {
        int rest = hash % n;
        return rest + (n & rest >> 31);
    }

    static int[] assign(Loop loop, int rows, int threads, ExecutorService pool) throws Exception {
        int[] ids = new int[rows];
        List<Callable<Object>> shares = new ArrayList<>();
        for (long i = 0; i < threads; i++) {
            int start = (int) (rows * i / threads), stop = (int) (rows * (i + 1) / threads);
            // Many short calls get the loop fully compiled, where one long call would stay in on-stack code.
            shares.add(Executors.callable(() -> {
                for (int at = start; at < stop; at += 4096) loop.run(ids, at, Math.min(at + 4096, stop));
            }));
        }
        for (Future<Object> share : pool.invokeAll(shares)) share.get();
        return ids;
    }

    static ByteBuffer read(Path file) throws Exception {
        return ByteBuffer.wrap(Files.readAllBytes(file)).order(ByteOrder.nativeOrder());
    }

    public static void main(String[] args) throws Exception {
        Path folder = Path.of(args[0]);
        int rows = Integer.parseInt(args[1]), n = Integer.parseInt(args[2]);
        long[] keys = new long[rows];
        int[] offsets = new int[rows + 1];
        read(folder.resolve("keys")).asLongBuffer().get(keys);
        read(folder.resolve("offsets")).asIntBuffer().get(offsets);
        byte[] text = read(folder.resolve("text")).array();
        HashPartitioner partitioner = new HashPartitioner(n);

        ExecutorService pool = Executors.newCachedThreadPool();
        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = requests.readLine()) != null; ) {
            String[] request = line.split(" ");
            Loop loop = switch (request[0]) {
                case "hash-code" -> (ids, start, stop) -> hashCodes(keys, partitioner, ids, start, stop);
                case "sql-int64" -> (ids, start, stop) -> sqlLongs(keys, n, ids, start, stop);
                case "sql-string" -> (ids, start, stop) -> sqlStrings(text, offsets, n, ids, start, stop);
                case "sql-int64-tuned" -> (ids, start, stop) -> sqlLongsBranchFree(keys, n, ids, start, stop);
                case "sql-string-tuned" -> (ids, start, stop) -> sqlStringsBranchFree(text, offsets, n, ids, start, stop);
                default -> throw new IllegalArgumentException(line);
            };
            int[] ids;
            long best = Long.MAX_VALUE, deadline = System.nanoTime() + (long) (1e9 * Double.parseDouble(request[2]));
            do {
                long began = System.nanoTime();
                ids = assign(loop, rows, Integer.parseInt(request[1]), pool);
                best = Math.min(best, System.nanoTime() - began);
            } while (System.nanoTime() < deadline);

            ByteBuffer bytes = ByteBuffer.allocate(4 * rows).order(ByteOrder.nativeOrder());
            bytes.asIntBuffer().put(ids);
            Files.write(folder.resolve("ids"), bytes.array());
            System.out.println(best / 1e9);
        }
        pool.shutdown();
    }
}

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
 * Each line of input names a loop and a thread count. The reply is the seconds taken, and the ids go to a file.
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

    /** One division and no branch, which is no slower than the code that Spark SQL generates. */
    static int pmod(int hash, int n) {
        int remainder = hash % n;
        return remainder + (n & (remainder >> 31));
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
                default -> throw new IllegalArgumentException(line);
            };
            long threads = Long.parseLong(request[1]);

            long began = System.nanoTime();
            int[] ids = new int[rows];
            List<Callable<Object>> shares = new ArrayList<>();
            for (int i = 0; i < threads; i++) {
                int start = (int) ((long) rows * i / threads), stop = (int) ((long) rows * (i + 1) / threads);
                // Many short calls get the loop fully compiled, where one long call would stay in on-stack code.
                shares.add(Executors.callable(() -> {
                    for (int at = start; at < stop; at += 4096) loop.run(ids, at, Math.min(at + 4096, stop));
                }));
            }
            for (Future<Object> share : pool.invokeAll(shares)) share.get();
            long nanos = System.nanoTime() - began;

            ByteBuffer bytes = ByteBuffer.allocate(4 * rows).order(ByteOrder.nativeOrder());
            bytes.asIntBuffer().put(ids);
            Files.write(folder.resolve("ids"), bytes.array());
            System.out.println(nanos / 1e9);
        }
        pool.shutdown();
    }
}

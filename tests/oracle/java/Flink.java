import java.util.List;
import org.apache.flink.api.java.tuple.Tuple;
import org.apache.flink.runtime.state.KeyGroupRangeAssignment;

/** The subtask that DataStream.keyBy sends a key to. */
public class Flink extends Oracle {
    @Override
    List<?> answer(String name, List<?> args) {
        int n = integer(args.get(1));
        int max = args.get(2) == null ? KeyGroupRangeAssignment.computeDefaultMaxParallelism(n) : integer(args.get(2));
        return each(args.get(0), key ->
                key == null ? null : KeyGroupRangeAssignment.assignKeyToParallelOperator(flink(key), max, n));
    }

    private static Object flink(Object key) {
        if (!(key instanceof Object[] fields)) return key;
        Tuple tuple = Tuple.newInstance(fields.length);
        for (int i = 0; i < fields.length; i++) tuple.setField(flink(fields[i]), i);
        return tuple;
    }
}

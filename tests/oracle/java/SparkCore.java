import java.lang.reflect.Array;
import java.lang.reflect.Field;
import java.util.*;
import org.apache.spark.*;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.api.python.PythonPartitioner;
import org.apache.spark.mllib.linalg.distributed.GridPartitioner;
import org.apache.spark.rdd.RDD;
import scala.Tuple2;
import scala.Tuple3;
import scala.math.Ordering;
import scala.math.Ordering$;
import scala.reflect.ClassTag;
import scala.reflect.ClassTag$;

/** Spark's own partitioner classes. It compiles against Spark 3 (Scala 2.12) as well as Spark 4. */
@SuppressWarnings({"rawtypes", "unchecked"})
public class SparkCore extends Oracle {
    @Override
    List<?> answer(String name, List<?> args) throws Exception {
        Object keys = args.get(0);
        if (name.equals("hash_code")) return each(keys, key -> Objects.hashCode(scala(key)));
        if (name.equals("range")) return range((List<List<?>>) keys, args);
        int n = integer(args.get(1));
        Partitioner partitioner = switch (name) {
            case "hash" -> new HashPartitioner(n);
            case "python" -> new PythonPartitioner(n, 0);
            case "passthrough" -> (Partitioner) Class.forName("org.apache.spark.PartitionIdPassthrough")
                    .getConstructor(int.class).newInstance(n);
            case "grid" -> new GridPartitioner(n, integer(args.get(2)), integer(args.get(3)), integer(args.get(4)));
            case "suggest" -> GridPartitioner.apply(n, integer(args.get(2)), integer(args.get(3)));
            default -> throw new IllegalArgumentException(name);
        };
        List<Object> ids = each(keys, key -> partitioner.getPartition(scala(key)));
        if (partitioner instanceof GridPartitioner) ids.add(0, partitioner.numPartitions());
        return ids;
    }

    /** Fits bounds. Gives both RDD ids, the number of bounds, a row that holds each, and the first rows' ids. */
    private List<Object> range(List<List<?>> partitions, List<?> args) throws Exception {
        JavaSparkContext context = new JavaSparkContext(SparkContext.getOrCreate());
        JavaRDD[] parts = new JavaRDD[partitions.size()];
        List<Object> keys = new ArrayList<>();
        for (int i = 0; i < parts.length; i++) {
            keys.addAll(each(partitions.get(i), SparkCore::scala));
            parts[i] = context.parallelize(each(partitions.get(i), key -> new Tuple2(scala(key), null)), 1);
        }
        RDD rdd = context.union(parts).rdd();
        int lastId = rdd.id();
        for (int others = integer(args.get(4)); others > 0; others--) lastId = context.sc().newRddId();

        Object example = keys.isEmpty() ? (Object) 0L : keys.get(0);
        Ordering ordering = ordering(example);
        RangePartitioner partitioner = new RangePartitioner(
                integer(args.get(1)), rdd, (Boolean) args.get(2), integer(args.get(3)), ordering, tag(example));
        Field field = RangePartitioner.class.getDeclaredField("rangeBounds");
        field.setAccessible(true);
        Object bounds = field.get(partitioner);

        Map<Object, Integer> rows = new TreeMap<>((Comparator) ordering);
        for (int row = 0; row < keys.size(); row++) rows.putIfAbsent(keys.get(row), row);
        List<Object> answer = new ArrayList<>(List.of(rdd.id(), lastId + 1, Array.getLength(bounds)));
        for (int i = 0; i < Array.getLength(bounds); i++) answer.add(rows.get(Array.get(bounds, i)));
        keys.stream().limit(integer(args.get(5))).forEach(key -> answer.add(partitioner.getPartition(key)));
        return answer;
    }

    /** The ordering that Scala finds for such a key. */
    private static Ordering ordering(Object key) throws Exception {
        Ordering$ scala = Ordering$.MODULE$;
        if (key instanceof Tuple2 pair) return scala.Tuple2(ordering(pair._1()), ordering(pair._2()));
        if (key instanceof Tuple3 t) return scala.Tuple3(ordering(t._1()), ordering(t._2()), ordering(t._3()));
        String name = switch (key.getClass().getSimpleName()) {
            case "Boolean", "Byte", "Short", "Long", "String" -> key.getClass().getSimpleName();
            case "Integer" -> "Int";
            case "Float" -> "DeprecatedFloatOrdering";
            case "Double" -> "DeprecatedDoubleOrdering";
            default -> null;
        };
        if (name == null) return scala.comparatorToOrdering((Comparator) Comparator.naturalOrder());
        return (Ordering) Class.forName("scala.math.Ordering$" + name + "$").getField("MODULE$").get(null);
    }

    /** Past 128 bounds, Spark picks its binary search by whether the key's class is primitive. */
    private static ClassTag tag(Object key) {
        return ClassTag$.MODULE$.apply(java.lang.invoke.MethodType.methodType(key.getClass()).unwrap().returnType());
    }

    private static Object scala(Object key) {
        if (!(key instanceof Object[] fields)) return key;
        try {
            return Class.forName("scala.Tuple" + fields.length).getConstructors()[0]
                    .newInstance(each(Arrays.asList(fields), SparkCore::scala).toArray());
        } catch (ReflectiveOperationException error) {
            throw new IllegalArgumentException(error);
        }
    }
}

import java.util.*;
import org.apache.spark.*;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.rdd.*;
import scala.collection.JavaConverters;
import scala.reflect.ClassTag$;

/** Runs Spark's coalescer and repartition. It compiles against Spark 3 and 4. */
@SuppressWarnings({"unchecked", "deprecation"})
public class Coalesce extends Oracle {
    record Parent(int index) implements Partition {}

    /** An RDD that is nothing but its partitions' locations. */
    static class Located extends RDD<Object> {
        final List<scala.collection.immutable.List<String>> locations = new ArrayList<>();

        Located(SparkContext context, List<?> parents) {
            super(context, JavaConverters.asScalaBuffer(new ArrayList<Dependency<?>>()).toList(), ClassTag$.MODULE$.Any());
            for (Object hosts : parents) locations.add(JavaConverters.asScalaBuffer((List<String>) hosts).toList());
        }

        public Partition[] getPartitions() {
            Partition[] parents = new Partition[locations.size()];
            Arrays.setAll(parents, Parent::new);
            return parents;
        }

        public scala.collection.immutable.List<String> getPreferredLocations(Partition parent) {
            return locations.get(parent.index());
        }

        public scala.collection.Iterator<Object> compute(Partition parent, TaskContext task) {
            throw new UnsupportedOperationException();
        }
    }

    List<?> answer(String name, List<?> args) {
        SparkContext context = SparkContext.getOrCreate(new SparkConf().setMaster("local[2]").setAppName("oracle")
            .set("spark.driver.host", "127.0.0.1").set("spark.driver.bindAddress", "127.0.0.1")
            .set("spark.ui.enabled", "false"));
        context.setLogLevel("ERROR");
        return switch (name) {
            case "coalesce" -> coalesce(
                new Located(context, (List<?>) args.get(0)), integer(args.get(1)),
                Double.parseDouble((String) args.get(2)), integer(args.get(3)));
            case "repartition" -> repartition(
                new JavaSparkContext(context), integer(args.get(0)), integer(args.get(1)), integer(args.get(2)));
            default -> throw new IllegalArgumentException(name);
        };
    }

    /** Returns the best round's nanoseconds, then for each group its host's number, its size and its parents. */
    static List<?> coalesce(Located parents, int numGroups, double slack, int rounds) {
        PartitionGroup[] groups = null;
        long best = Long.MAX_VALUE;
        for (int round = 0; round < rounds; round++) {
            long start = System.nanoTime();
            groups = new DefaultPartitionCoalescer(slack).coalesce(numGroups, parents);
            best = Math.min(best, System.nanoTime() - start);
        }
        List<Object> answer = new ArrayList<>(List.of(best));
        for (PartitionGroup group : groups) {
            answer.add(group.prefLoc().isEmpty() ? "-1" : group.prefLoc().get().replaceAll("\\D", ""));
            answer.add(group.numPartitions());
            for (int at = 0; at < group.numPartitions(); at++) answer.add(group.partitions().apply(at).index());
        }
        return answer;
    }

    /** Shuffles equal input partitions for real, and returns where each row went. */
    static List<?> repartition(JavaSparkContext context, int sources, int rowsEach, int n) {
        List<Integer> rows = new ArrayList<>();
        for (int row = 0; row < sources * rowsEach; row++) rows.add(row);
        List<List<Integer>> parts = context.parallelize(rows, sources).repartition(n).glom().collect();
        Integer[] ids = new Integer[rows.size()];
        for (int id = 0; id < n; id++) for (int row : parts.get(id)) ids[row] = id;
        return Arrays.asList(ids);
    }
}
